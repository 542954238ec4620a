package testnet_test

import (
	"bytes"
	"io"
	"slices"
	"syscall"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/testnet"
)

func TestPayloadIsTheSameHoweverItIsCut(t *testing.T) {
	for _, size := range []int{0, 1, 7, 8, 9, 4099, 1<<20 + 3} {
		p := testnet.Payload{Seed: uint64(size), Size: size}
		var sent bytes.Buffer
		require.NoError(t, p.Send(&sent))
		assert.True(t, bytes.Equal(p.Bytes(), sent.Bytes()), "size %d", size)
		require.NoError(t, p.VerifyAll(iotest.DataErrReader(iotest.HalfReader(&sent))))
	}
}

func TestVerifyFindsDamage(t *testing.T) {
	p := testnet.Payload{Seed: 1, Size: 8192}
	good := p.Bytes()
	flipped := slices.Clone(good)
	flipped[5000] ^= 1
	for want, stream := range map[string]io.Reader{
		"byte 5000 of 8192 is":   bytes.NewReader(flipped),
		"byte 4096 of 8192 is":   bytes.NewReader(slices.Concat(good[:4096], good[:4096])),
		"byte 0 of 8192 is":      bytes.NewReader(testnet.Payload{Seed: 2, Size: p.Size}.Bytes()),
		"byte 8191 of 8192: EOF": bytes.NewReader(good[:8191]),
		"goes on":                bytes.NewReader(append(slices.Clone(good), 0)),
		"want a bare EOF":        io.MultiReader(bytes.NewReader(good), iotest.ErrReader(syscall.ECONNRESET)),
	} {
		assert.ErrorContains(t, p.VerifyAll(stream), want)
	}
}
