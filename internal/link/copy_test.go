package link

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestCopyIsTheBuiltInCopy(t *testing.T) {
	source := rand.NewChaCha8([32]byte{})
	r, src := rand.New(source), make([]byte, 20_000)
	_, _ = source.Read(src)
	for range 2000 {
		want, got := make([]byte, len(src)), make([]byte, len(src))
		from, to, end := r.IntN(5000), r.IntN(5000), 5000+r.IntN(15_000)
		require.Equal(t, copy(want[to:end], src[from:]), Copy(got[to:end], src[from:]))
		require.True(t, bytes.Equal(want, got))
	}
}
