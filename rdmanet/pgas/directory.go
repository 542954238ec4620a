package pgas

import (
	"encoding/binary"
	"net/netip"
)

// directory is all that a rank holds for another that it has not spoken to: its IP
// address and its port. That is 6 bytes if all have IPv4 addresses, and otherwise 18.
type directory struct {
	entries []byte
	stride  int
}

const (
	narrowEntry = 4 + 2
	wideEntry   = 16 + 2
)

func newDirectory(size int) *directory {
	return &directory{entries: make([]byte, size*wideEntry), stride: wideEntry}
}

// directoryOf takes another's entries over.
func directoryOf(entries []byte, size int) (d *directory, ok bool) {
	d = &directory{entries: entries, stride: len(entries) / size}
	return d, len(entries) == size*narrowEntry || len(entries) == size*wideEntry
}

func (d *directory) size() int { return len(d.entries) / d.stride }

func (d *directory) entry(r Rank) []byte { return d.entries[int(r)*d.stride:][:d.stride] }

func (d *directory) set(r Rank, a netip.AddrPort) {
	ip, e := a.Addr().As16(), d.entry(r)
	binary.BigEndian.PutUint16(e[copy(e, ip[wideEntry-d.stride:]):], a.Port())
}

// at returns an address without a port for a rank that has not been set.
func (d *directory) at(r Rank) netip.AddrPort {
	e := d.entry(r)
	ip, _ := netip.AddrFromSlice(e[:d.stride-2])
	return netip.AddrPortFrom(ip.Unmap(), binary.BigEndian.Uint16(e[d.stride-2:]))
}

// compact returns d, or the same in less memory.
func (d *directory) compact() *directory {
	for r := range Rank(d.size()) {
		if !d.at(r).Addr().Is4() {
			return d
		}
	}
	narrow := &directory{entries: make([]byte, d.size()*narrowEntry), stride: narrowEntry}
	for r := range Rank(d.size()) {
		narrow.set(r, d.at(r))
	}
	return narrow
}
