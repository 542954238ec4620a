package wire

import (
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/ringbuf"
)

func randomToken(r *rand.Rand) (t Token) {
	for i := range t {
		t[i] = byte(r.Uint32())
	}
	return t
}

func randomEnds(r *rand.Rand) Ends {
	end := func() netip.AddrPort {
		b := randomToken(r)
		addrs := []netip.Addr{netip.AddrFrom16(b), netip.AddrFrom4([4]byte(b[:]))}
		return netip.AddrPortFrom(addrs[r.IntN(2)], uint16(r.Uint32()))
	}
	return Ends{Local: end(), Remote: end()}
}

// sampleMessages returns every kind with every code, and every field in use.
func sampleMessages() (messages []Message) {
	r := rand.New(rand.NewPCG(1, 0))
	for kind := Hint; kind < kinds; kind++ {
		for _, code := range append(reason.Codes(), "") {
			m := Message{
				Kind: kind, Flags: Flags(r.Uint32()), Call: CallID(r.Uint32()), Ring: ringbuf.MinSize << r.IntN(21),
				Code: code, Token: randomToken(r), Process: ProcessID(r.Uint32()),
			}
			if kind.hasEnds() {
				m.Ends = randomEnds(r)
			} else {
				m.Proof, m.Position, m.Link, m.Serial, m.Count = randomToken(r), r.Uint64(), LinkID(r.Uint32()), r.Uint32(), r.Uint32()
			}
			messages = append(messages, m)
		}
	}
	return messages
}

func parse(b []byte) (Message, error) { return ParseMessage((*[MessageSize]byte)(b)) }

func TestMessagesRoundTrip(t *testing.T) {
	for _, m := range sampleMessages() {
		b := m.Append([]byte("before"))[len("before"):]
		require.Len(t, b, MessageSize)
		got, err := parse(b)
		require.NoError(t, err)
		require.Equal(t, m, got)
	}
}

func TestEndsAreTheSameFromBothSides(t *testing.T) {
	sent := Message{Kind: Call, Ring: ringbuf.MinSize, Ends: Ends{
		Local:  netip.MustParseAddrPort("[::ffff:192.0.2.1]:1"),
		Remote: netip.MustParseAddrPort("[fe80::1%eth0]:2"),
	}}
	got, err := parse(sent.Append(nil))
	require.NoError(t, err)
	want := Ends{Local: netip.MustParseAddrPort("[fe80::1]:2"), Remote: netip.MustParseAddrPort("192.0.2.1:1")}
	assert.Equal(t, want, got.Ends.Reversed())
}

func TestBadMessagesAreRefused(t *testing.T) {
	_, err := parse(make([]byte, MessageSize))
	require.ErrorContains(t, err, "not rdmanet's protocol")
	for _, kind := range []Kind{0, kinds, math.MaxUint8} {
		_, err = parse((&Message{Kind: kind}).Append(nil))
		require.ErrorContains(t, err, "unknown kind")
	}
	for _, kind := range []Kind{Call, Answer, Offer, Chunk} {
		for _, ring := range []ringbuf.Size{0, ringbuf.MinSize / 2, ringbuf.MinSize + 1, 2 * ringbuf.MaxSize} {
			_, err = parse((&Message{Kind: kind, Ring: ring}).Append(nil))
			require.ErrorContains(t, err, "rings of")
		}
	}
}

func TestThePeersTextIsNotPassedOn(t *testing.T) {
	b := (&Message{Kind: Decline, Code: "a line for the log, and a long one"}).Append(nil)
	require.Len(t, b, MessageSize)
	b[codeOffset] = math.MaxUint8
	got, err := parse(b)
	require.NoError(t, err)
	assert.Equal(t, reason.SetupFailed, got.Code)
}

// padded returns a message of version 1, which is 96 bytes like that of any other.
func padded(s string) []byte { return append([]byte(s), make([]byte, 96-len(s))...) }

func TestVersion1IsUnderstood(t *testing.T) {
	const loopback = "\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\xff\xff\x7f\x00\x00\x01"
	_, err := parse(padded("RDMN\x01\x01\x00\x00\x00\x10\x00\x00\x00\x00\x00\x00" + loopback + "\x9c\x40" + loopback + "\x00\x50"))
	require.Error(t, err)
	assert.Equal(t, reason.Version, reason.Of(err).Code, "its first message")

	got, err := parse(padded("RDMN\x01\x03\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x07version"))
	require.NoError(t, err)
	assert.Equal(t, Message{Kind: Decline, Code: reason.Version}, got)
}

// Version 1 reads the magic, the version and the kind, and of a decline, which is kind
// 3, the code at byte 16. It answers all else of another version with a decline.
func TestVersion1UnderstandsUs(t *testing.T) {
	for _, m := range sampleMessages() {
		b := m.Append(nil)
		require.Len(t, b, 96)
		require.Equal(t, "RDMN", string(b[:4]))
		require.NotEqualValues(t, 1, b[4])
		require.Equal(t, m.Kind == Decline, b[5] == 3)
		if m.Kind == Decline {
			require.EqualValues(t, m.Code, b[17:][:b[16]])
		}
	}
}

func FuzzParseMessage(f *testing.F) {
	for _, m := range sampleMessages() {
		if m.Code == reason.Busy {
			f.Add(m.Append(nil))
		}
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		m, err := parse(slices.Concat(b, make([]byte, MessageSize)))
		if err != nil {
			require.Zero(t, m)
			return
		}
		require.Contains(t, append(reason.Codes(), ""), m.Code)
		again, err := parse(m.Append(nil))
		require.NoError(t, err)
		require.Equal(t, m, again)
	})
}

var sampleRecords = []Record{
	{Length: 1}, {Offset: 1<<40 + 5, Length: 70_000}, {Offset: math.MaxUint64, Length: MaxRecord},
	{Lease: 1}, {Offset: 1<<63 + 9, Lease: math.MaxUint32},
}

func TestRecordsRoundTrip(t *testing.T) {
	for _, r := range sampleRecords {
		b := r.Append(nil)
		require.Len(t, b, RecordSize)
		got, err := ParseRecord((*[RecordSize]byte)(b))
		require.NoError(t, err)
		assert.Equal(t, r, got)
	}
	assert.GreaterOrEqual(t, MaxRecord, int(ringbuf.MaxSize), "a whole ring can be sent again in one record")
}

func TestBadRecordsAreRefused(t *testing.T) {
	changed := func(r Record, at int, to byte) []byte {
		b := r.Append(nil)
		b[at] = to
		return b
	}
	for name, b := range map[string][]byte{
		"no data":         Record{}.Append(nil),
		"too much data":   Record{Length: MaxRecord + 1}.Append(nil),
		"no lease":        changed(Record{}, 0, linkRecord),
		"no kind":         changed(Record{Length: 1}, 0, 0),
		"an unknown kind": changed(Record{Length: 1}, 0, overflowRecord+1),
		"no zeros":        changed(Record{Lease: 1}, 3, 1),
	} {
		_, err := ParseRecord((*[RecordSize]byte)(b))
		assert.ErrorContains(t, err, "in place of a record", name)
	}
}

func FuzzParseRecord(f *testing.F) {
	for _, r := range sampleRecords {
		f.Add(r.Append(nil))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		b = slices.Concat(b, make([]byte, RecordSize))[:RecordSize]
		r, err := ParseRecord((*[RecordSize]byte)(b))
		if err != nil {
			require.Zero(t, r)
			return
		}
		require.NotEqual(t, r.Length > 0, r.Lease > 0)
		require.LessOrEqual(t, r.Length, MaxRecord)
		require.Equal(t, b, r.Append(nil))
	})
}

func TestMarkerIsItsHashAndThenItsToken(t *testing.T) {
	m := Marker{Hash: NewToken(), Token: NewToken()}
	assert.Equal(t, slices.Concat(m.Hash[:], m.Token[:]), m.Append(nil))
	assert.Len(t, m.Append(nil), MarkerSize)
}

func sampleIntros() []Intro {
	r := rand.New(rand.NewPCG(2, 0))
	return []Intro{
		{Kind: Hint, Flags: Urgent, Process: ProcessID(r.Uint32()), Call: CallID(r.Uint32())},
		{Kind: Call, Flags: InDial | Again, Process: ProcessID(r.Uint32()), Ends: randomEnds(r)},
		{Kind: Joined, Process: ProcessID(r.Uint32()), Token: randomToken(r)},
	}
}

func TestIntrosRoundTripWithOrWithoutPadding(t *testing.T) {
	for _, i := range sampleIntros() {
		require.Len(t, i.Bytes(), IntroSize)
		for _, padding := range []string{"", "padding"} {
			got, err := ParseIntro(append(i.Bytes(), padding...))
			require.NoError(t, err)
			assert.Equal(t, i, got)
		}
	}
}

func TestBadIntrosAreRefused(t *testing.T) {
	for n := range IntroSize {
		_, err := ParseIntro(Intro{Kind: Hint}.Bytes()[:n])
		require.ErrorContains(t, err, "too short")
	}
	for _, kind := range []Kind{0, Answer, kinds} {
		_, err := ParseIntro(Intro{Kind: kind}.Bytes())
		require.ErrorContains(t, err, "unknown purpose")
	}
}

func FuzzParseIntro(f *testing.F) {
	for _, i := range sampleIntros() {
		f.Add(i.Bytes())
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		i, err := ParseIntro(b)
		if err != nil {
			require.Zero(t, i)
			return
		}
		again, err := ParseIntro(i.Bytes())
		require.NoError(t, err)
		require.Equal(t, i, again)
	})
}

func TestTokensDiffer(t *testing.T) {
	a := NewToken()
	b := a
	assert.True(t, a.Equal(b))
	b[len(b)-1]++
	assert.False(t, a.Equal(b))
	assert.False(t, a.Equal(NewToken()))
}

func TestHashDependsOnEveryInputAndWhereItEnds(t *testing.T) {
	token, ab := Token{1}, []byte("ab")
	hashes := []Token{
		Token{2}.Hash(ForMarker),
		token.Hash(ForMarker, nil),
		token.Hash(ForMarker, ab),
		token.Hash(ForMarker, ab[:1], ab[1:]),
		token.Hash(ForMarker, make([]byte, 256)),
		token.Hash(ForMarker, make([][]byte, 257)...),
	}
	for _, p := range []Purpose{ForSecret, ForMarker, ClientAgain, ServerAgain, ClientPropose, ServerPropose, ClientAccept, ServerAccept} {
		hashes = append(hashes, token.Hash(p))
	}
	for i, h := range hashes {
		assert.Equal(t, i, slices.Index(hashes, h))
	}
	assert.Equal(t, token.Hash(ForMarker, ab), token.Hash(ForMarker, []byte("ab")))
}
