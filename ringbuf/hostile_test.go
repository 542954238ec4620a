package ringbuf

import (
	"encoding/binary"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// spentFlow returns a flow that has sent half its ring in one message.
func spentFlow(t *testing.T) *Flow {
	f, err := NewFlow(Limits{Ring: MinSize, Sends: 4, Receives: MinReceives, PeerReceives: MinReceives})
	require.NoError(t, err)
	f.Publish(Pos(MinSize / 2))
	_, ok := f.Next()
	require.True(t, ok)
	return f
}

// In each case the last immediate is the first that is out of range.
var badImmediates = map[string][]Immediate{
	"longer than the ring":      {newImmediate(65, 0, 0)},
	"the longest length":        {newImmediate(lengthMask, 0, 0)},
	"one byte past its credit":  {newImmediate(64, 0, 0), newImmediate(1, 0, 0)},
	"credit for unsent bytes":   {newImmediate(0, unitsPerRing/2, 0), newImmediate(0, 1, 0)},
	"receives that were unused": {newImmediate(0, 0, 1), newImmediate(0, 0, 1)},
	"more than its receives":    slices.Repeat([]Immediate{newImmediate(1, 0, 0)}, MinReceives+1),
	"the reserved bit":          {reservedBit},
	"every bit":                 {math.MaxUint32},
}

func TestImmediatesOutOfRangeAreRefused(t *testing.T) {
	for name, immediates := range badImmediates {
		t.Run(name, func(t *testing.T) {
			f, last := spentFlow(t), len(immediates)-1
			for _, imm := range immediates[:last] {
				require.NoError(t, f.Received(imm))
			}
			arrived, credited := f.Arrived(), f.Credited()
			require.ErrorIs(t, f.Received(immediates[last]), ErrProtocol)
			require.Equal(t, arrived, f.Arrived())
			require.Equal(t, credited, f.Credited())
		})
	}
}

func TestTailPastItsCreditIsRefused(t *testing.T) {
	f := spentFlow(t)
	require.NoError(t, f.Tail(64))
	for _, pos := range []Pos{65, math.MaxUint64} {
		require.ErrorIs(t, f.Tail(pos), ErrProtocol)
	}
	require.NoError(t, f.Tail(3))
	require.Equal(t, Pos(64), f.Arrived())
}

// FuzzImmediates takes records of five bytes: an immediate or a tail word, and a byte
// that says which, and what this end does next. Whatever a flow accepts, Reader and
// Writer must too.
func FuzzImmediates(f *testing.F) {
	for _, immediates := range badImmediates {
		for _, local := range []byte{0, 0x2b, 0x7f, 0xff} {
			var script []byte
			for _, imm := range immediates {
				script = append(binary.BigEndian.AppendUint32(script, uint32(imm)), local)
			}
			f.Add(script)
		}
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		flow, ring := spentFlow(t), make([]byte, MinSize)
		reader, writer := NewReader(MinSize, 0), NewWriter(MinSize, 0)
		writer.Advance(int(MinSize / 2))
		last := Seq(1)
		for ; len(script) >= 5; script = script[5:] {
			word, local := binary.BigEndian.Uint32(script), script[4]
			var err error
			if local&0x80 != 0 {
				err = flow.Tail(Pos(word))
			} else {
				err = flow.Received(Immediate(word))
			}
			require.NoError(t, reader.Arrive(flow.Arrived()))
			require.Equal(t, flow.Arrived(), reader.Arrived())
			require.NoError(t, writer.Credit(flow.Credited()))
			if err != nil {
				require.ErrorIs(t, err, ErrProtocol)
				return
			}

			amount := int(local & 0x1f)
			reader.Advance(min(amount, len(reader.Data().In(ring))))
			flow.ReturnCredit(reader.Consumed())
			if local&0x20 != 0 {
				writer.Advance(min(amount, len(writer.Space().In(ring))))
				flow.Publish(writer.Written())
			}
			if local&0x40 != 0 {
				flow.Completed(last)
			}
			require.LessOrEqual(t, flow.Repost(), MinReceives)
			for r, ok := flow.Next(); ok; r, ok = flow.Next() {
				require.Len(t, r.Span.In(ring), r.Span.Length)
				require.LessOrEqual(t, flow.InFlight(), flow.limits.Sends)
				last = r.Seq
			}
		}
	})
}
