package message

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzRequest(f *testing.F) {
	f.Add((&Request{Op: Store, ID: 1, A: 2, B: 3, Key: []byte("key"), Value: []byte("value"), Expect: []byte("old")}).Append(nil))
	f.Fuzz(func(t *testing.T, b []byte) {
		if r, ok := ParseRequest(b); ok {
			again, ok := ParseRequest(r.Append(nil))
			require.True(t, ok)
			require.Equal(t, r, again)
		}
		if r, ok := ParseReply(b); ok {
			require.Equal(t, b, r.Append(nil))
		}
	})
}
