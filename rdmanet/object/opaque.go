package object

import (
	"encoding/binary"
	"net/netip"
	"reflect"
	"time"
	"unsafe"
)

// Two types of the standard library point to things that belong to their process,
// so they travel by their meaning.

func opaqueForm(t reflect.Type) (f form, opaque bool) {
	switch {
	case t.ConvertibleTo(reflect.TypeFor[time.Time]()):
		return formTime, true
	case t.ConvertibleTo(reflect.TypeFor[netip.Addr]()):
		return formAddr, true
	}
	return formFlat, false
}

// A time is its zone's kind (1 byte), seconds since 1970 (8) and nanoseconds (4).
// Unless it is in UTC, the zone's offset (8) and its abbreviation follow.
type zoneKind byte

const (
	inUTC zoneKind = iota + 1
	inLocal
	inOther
)

// zone becomes one *time.Location in each value, so that equal times stay equal.
type zone struct {
	name   string
	offset int
}

const zoneCost cost = 256

const timeSize, offsetSize = 13, 8

func (e *encoder) time(at unsafe.Pointer) {
	t := *(*time.Time)(at)
	name, offset := t.Zone()
	kind := inOther
	switch t.Location() {
	case time.UTC:
		kind = inUTC
	case time.Local:
		kind = inLocal
	}
	b := append(e.scratch[:0], byte(kind))
	b = binary.LittleEndian.AppendUint64(b, uint64(t.Unix()))
	b = binary.LittleEndian.AppendUint32(b, uint32(t.Nanosecond()))
	if e.out.bytes(b); kind != inUTC {
		e.out.bytes(binary.LittleEndian.AppendUint64(b[:0], uint64(offset)))
		if z := (zone{name, offset}); !e.zones[z] {
			if e.charge(zoneCost); e.zones == nil {
				e.zones = map[zone]bool{}
			}
			e.zones[z] = true
		}
		e.string(name)
	}
}

func (d *decoder) time(at unsafe.Pointer) {
	b := d.scratch[:timeSize]
	d.in.bytes(b)
	kind, nanoseconds := zoneKind(b[0]), binary.LittleEndian.Uint32(b[9:])
	if kind < inUTC || kind > inOther || nanoseconds >= uint32(time.Second) {
		corrupt("a time is out of range")
	}
	t := time.Unix(int64(binary.LittleEndian.Uint64(b[1:])), int64(nanoseconds))
	if kind == inUTC {
		*(*time.Time)(at) = t.UTC()
		return
	}
	d.in.bytes(b[:offsetSize])
	offset, name := int(binary.LittleEndian.Uint64(b)), d.string()
	location := d.zones[zone{name, offset}]
	if location == nil {
		if d.charge(zoneCost); d.zones == nil {
			d.zones = map[zone]*time.Location{}
		}
		location = time.FixedZone(name, offset)
		d.zones[zone{name, offset}] = location
	}
	if localName, localOffset := t.Zone(); kind != inLocal || name != localName || offset != localOffset {
		t = t.In(location)
	}
	*(*time.Time)(at) = t
}

// An address is its length (1 byte) and its bytes. An IPv6 one has its zone after them.

func (e *encoder) addr(at unsafe.Pointer) {
	a := *(*netip.Addr)(at)
	b, _ := a.WithZone("").AppendBinary(e.scratch[:0])
	e.out.byte(byte(len(b)))
	if e.out.bytes(b); a.Is6() {
		e.string(a.Zone())
	}
}

func (d *decoder) addr(at unsafe.Pointer) {
	n := d.in.byte()
	if n != 0 && n != 4 && n != 16 {
		corrupt("an IP address has a wrong length")
	}
	d.in.bytes(d.scratch[:n])
	a, _ := netip.AddrFromSlice(d.scratch[:n])
	if a.Is6() {
		a = a.WithZone(d.string())
	}
	*(*netip.Addr)(at) = a
}
