package path

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/wire"
)

var marker = markers[dialer][0]

func randomBytes(n int) []byte {
	p := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n)}).Read(p)
	return p
}

func data(offset wire.Offset, p string) []byte {
	return append(wire.Record{Offset: offset, Length: len(p)}.Append(nil), p...)
}

// fromRing is what every run gives in readAll.
const fromRing = "ring"

// readAll gives r a lifeline in pieces and then a FIN. It returns what r delivers, and
// its last step.
func readAll(t *testing.T, r *Reader, lifeline []byte, piece int) (got []byte, last Step) {
	take := func(p []byte) int {
		require.NotEmpty(t, p, "a read has room")
		n := copy(p[:min(len(p), piece)], lifeline)
		if lifeline = lifeline[n:]; n == 0 {
			r.Ended(nil)
		}
		return n
	}
	p := make([]byte, piece)
	for range 3*len(lifeline) + 10 {
		switch step := r.Next(); step {
		case TakeHeld:
			got = append(got, p[:r.Take(p)]...)
		case ReadDirect:
			n := take(p[:min(piece, r.Direct())])
			got = append(got, p[:r.Received(p[:n])]...)
		case ReadSpare, AwaitMarker:
			if r.HasEnded() {
				r.Unsettled()
			} else {
				r.Hold(take(r.Spare()))
			}
		case ReturnToken:
			r.TakeToken()
		case ReadRing:
			require.NotZero(t, r.Run())
			got = append(got, fromRing...)
			r.EndRun(uint64(len(fromRing)))
		case EOF, Reset:
			require.Equal(t, step, r.Next(), "the end lasts")
			require.Equal(t, step == Reset, r.Err() != nil)
			return got, step
		}
	}
	require.Fail(t, "the reader does not come to an end")
	return nil, Reset
}

// What follows two bare bytes, at whose end a marker is expected.
var lifelines = map[string]struct {
	rest []byte
	want string
	last Step
}{
	"nothing":        {nil, "", EOF},
	"other bytes":    {[]byte("bare"), "bare", EOF},
	"a lookalike":    {slices.Concat(marker.Hash[:15], []byte("x")), string(marker.Hash[:15]) + "x", EOF},
	"a cut hash":     {marker.Hash[:3], "", Reset},
	"a cut token":    {marker.Append(nil)[:20], "", Reset},
	"a marker alone": {marker.Append(nil), "", EOF},
	"records":        {framed(data(2, "one"), linkRecord(5), data(9, "two")), "one" + fromRing + "two", EOF},
	"bytes again":    {framed(linkRecord(2), data(4, "ngs"), data(6, "s")), "rings", EOF},
	"a cut record":   {framed(data(2, "one"), data(5, "two")[:9]), "one", EOF},
	"a gap":          {framed(data(2, "one"), data(6, "two")), "one", Reset},
	"an early link":  {framed(data(2, "one"), linkRecord(4)), "one", Reset},
	"a late link":    {framed(linkRecord(3)), "", Reset},
	"no record":      {framed([]byte("GET / HTTP/1.1\r\n")), "", Reset},
}

func framed(records ...[]byte) []byte {
	return append(marker.Append(nil), slices.Concat(records...)...)
}

func linkRecord(offset wire.Offset) []byte { return wire.Record{Offset: offset, Lease: 1}.Append(nil) }

func TestReaderFollowsOrRefusesALifeline(t *testing.T) {
	for name, c := range lifelines {
		for _, piece := range []int{1, 7, 1000} {
			var r Reader
			require.True(t, r.Expect(2, marker.Hash))
			got, last := readAll(t, &r, append([]byte("hi"), c.rest...), piece)
			assert.Equal(t, "hi"+c.want, string(got), name)
			assert.Equal(t, c.last, last, name)
		}
	}
}

// FuzzReader requires that no lifeline makes the reader panic or spin, that how it is
// cut into reads does not matter, and that one without the marker is delivered as it is.
func FuzzReader(f *testing.F) {
	for _, c := range lifelines {
		f.Add(append([]byte("hi"), c.rest...), uint8(2), uint16(6))
	}
	f.Fuzz(func(t *testing.T, lifeline []byte, at uint8, piece uint16) {
		var cut, whole Reader
		cut.Expect(wire.Offset(at), marker.Hash)
		whole.Expect(wire.Offset(at), marker.Hash)
		got, last := readAll(t, &cut, lifeline, 1+int(piece))
		want, wantLast := readAll(t, &whole, lifeline, 1+len(lifeline))
		require.Equal(t, string(want), string(got))
		require.Equal(t, wantLast, last)

		rest := lifeline[min(int(at), len(lifeline)):]
		if len(rest) == 0 || !bytes.HasPrefix(marker.Hash[:], rest[:min(len(rest), len(marker.Hash))]) {
			require.Equal(t, string(lifeline), string(got))
			require.Equal(t, EOF, last)
		}
	})
}

func TestResetWithinAMarkerEndsTheWait(t *testing.T) {
	var r Reader
	r.Expect(0, marker.Hash)
	r.Hold(copy(r.Spare(), marker.Hash[:3]))
	require.Equal(t, AwaitMarker, r.Next())
	r.Ended(errConnReset)
	require.Equal(t, Reset, r.Next())
	r.Break(errors.New("a later cause"))
	assert.Equal(t, errConnReset, r.Err())
	assert.False(t, r.Expect(0, marker.Hash))
}

func TestLargeReadThatMeetsAMarkerIsKeptWholeAndThenFreed(t *testing.T) {
	var r Reader
	payload := string(randomBytes(100_000))
	require.Equal(t, ReadDirect, r.Next())
	r.Expect(0, marker.Hash)
	require.Zero(t, r.Received(framed(linkRecord(0), data(4, payload))))
	require.Equal(t, ReturnToken, r.Next())
	require.Equal(t, marker.Token, r.TakeToken())
	require.Equal(t, ReadRing, r.Next())
	require.NotEmpty(t, r.Spare())

	r.EndRun(4)
	require.Equal(t, TakeHeld, r.Next())
	got := make([]byte, len(payload))
	assert.Equal(t, payload, string(got[:r.Take(got)]))
	assert.LessOrEqual(t, cap(r.buf), spareSize)
}

func TestLongTailThatComesTwiceIsDropped(t *testing.T) {
	const arrived = 90_000
	payload := randomBytes(100_000)
	var s Stream
	w, r := &s.Writer, &s.Reader
	p, _ := w.Propose()
	w.Accept(p, marker)
	r.Expect(0, marker.Hash)
	prefix, _ := w.Begin(len(payload), 1)
	r.Hold(copy(r.Spare(), prefix))
	w.Sent(len(prefix), nil)
	r.Next()
	r.TakeToken()
	require.Equal(t, ReadRing, r.Next())

	r.EndRun(arrived)
	w.EndRun(uint64(len(payload)), payload[10:])
	owed, _ := w.Begin(0, 0)
	got, last := readAll(t, r, owed, 50_000)
	assert.Equal(t, payload[arrived:], got)
	assert.Equal(t, EOF, last)
}

func TestBothEndsKeepTheSameOpening(t *testing.T) {
	payload := randomBytes(2 * MaxOpening)
	var s Stream
	for piece := range slices.Chunk(payload, 7) {
		_, n := s.Writer.Begin(len(piece), 0)
		s.Writer.Sent(n, piece)
	}
	readAll(t, &s.Reader, payload, 5)
	assert.Equal(t, payload[:MaxOpening], s.Writer.Opening())
	assert.Equal(t, payload[:MaxOpening], s.Reader.Opening())
}

func TestOffsetThatHasBeenReadPastIsRefused(t *testing.T) {
	var r Reader
	r.Received([]byte("abc"))
	assert.False(t, r.Expect(2, marker.Hash))
	assert.True(t, r.Expect(3, marker.Hash))
}

func TestSessionCannotUndoAMarker(t *testing.T) {
	var r Reader
	r.Expect(0, marker.Hash)
	r.Hold(copy(r.Spare(), framed(data(0, "one"))))
	require.Equal(t, ReturnToken, r.Next())
	r.Withdrawn()
	assert.False(t, r.Expect(9, marker.Hash))
	got, _ := readAll(t, &r, nil, 10)
	assert.Equal(t, "one", string(got))
}

func TestGlimpseRulesOutAMarkerAndTakesNothing(t *testing.T) {
	hash := wire.Token{1, 2, 3}
	for _, test := range []struct {
		next []byte
		want State
	}{{nil, Expecting}, {hash[:2], Expecting}, {append(hash[:], 9), Expecting}, {[]byte{1, 3}, Bare}} {
		var r Reader
		require.True(t, r.Expect(0, hash))
		r.Glimpse(test.next)
		assert.Equal(t, test.want, r.State(), "%v", test.next)
		assert.False(t, r.Holds())
	}
}
