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
	f.Publish(At(Pos(MinSize / 2)))
	_, ok := f.Next()
	require.True(t, ok)
	return f
}

// In each case the last immediate is the first that is out of range.
var badImmediates = map[string][]Immediate{
	"longer than the ring":      {dataImmediate(65, 0, 0)},
	"the longest length":        {dataImmediate(lengthMask, 0, 0)},
	"one byte past its credit":  {dataImmediate(64, 0, 0), dataImmediate(1, 0, 0)},
	"an end past its credit":    {endImmediate(65)},
	"an end before its data":    {dataImmediate(10, 0, 0), endImmediate(9)},
	"data after the end":        {endImmediate(10), dataImmediate(0, 1, 0), dataImmediate(1, 0, 0)},
	"a second end":              {endImmediate(64), endImmediate(64)},
	"credit for unsent bytes":   {dataImmediate(0, unitsPerRing/2, 0), dataImmediate(0, 1, 0)},
	"receives that were unused": {dataImmediate(0, 0, 1), dataImmediate(0, 0, 1)},
	"the end marker's receive":  slices.Repeat([]Immediate{dataImmediate(1, 0, 0)}, MinReceives),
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

// FuzzImmediates takes records of five bytes: an immediate, and a byte that says
// what this end does next. Whatever a flow accepts, Reader and Writer must too.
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
		reader, writer := NewReader(MinSize), NewWriter(MinSize)
		writer.Advance(int(MinSize / 2))
		last, closed := Seq(1), false
		for ; len(script) >= 5; script = script[5:] {
			err := flow.Received(Immediate(binary.BigEndian.Uint32(script)))
			require.NoError(t, reader.Arrive(flow.Arrived()))
			require.Equal(t, flow.Arrived(), reader.Arrived())
			require.NoError(t, writer.Credit(flow.Credited()))
			if err != nil {
				require.ErrorIs(t, err, ErrProtocol)
				return
			}

			local := script[4]
			amount := int(local & 0x1f)
			reader.Advance(min(amount, len(reader.Data().In(ring))))
			flow.Release(reader.Consumed())
			if local&0x20 != 0 && !closed {
				writer.Advance(min(amount, len(writer.Space().In(ring))))
				flow.Publish(At(writer.Written()))
			}
			if local&0x40 != 0 {
				flow.Completed(last)
			}
			if local&0x80 != 0 {
				closed = true
				flow.Publish(EndAt(writer.Written()))
			}
			require.Less(t, flow.Repost(), MinReceives)
			for r, ok := flow.Next(); ok; r, ok = flow.Next() {
				require.Len(t, r.Span.In(ring), r.Span.Length)
				require.LessOrEqual(t, flow.InFlight(), flow.limits.Sends)
				last = r.Seq
			}
		}
	})
}
