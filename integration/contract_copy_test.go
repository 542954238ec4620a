package integration

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

// A proxy's source often ends only after the peer has had its answer and left.
func readFromOutlastsThePeer(t *testing.T, n way) {
	client, server := pair(t, n)
	source, feed, err := os.Pipe()
	require.NoError(t, err)
	defer source.Close()
	defer feed.Close()
	var copied int64
	done := start(func() (err error) { copied, err = io.Copy(client, source); return err })

	answer := testnet.Payload{Seed: 41, Size: 3001}
	require.NoError(t, errors.Join(answer.Send(feed), answer.Verify(server), server.Close()))
	require.ErrorIs(t, readByte(client), io.EOF)
	requireBlocked(t, done)
	require.NoError(t, feed.Close())
	require.NoError(t, await(t, done))
	require.EqualValues(t, answer.Size, copied)
}

// Finding the end of the file must not wait for room in the ring.
func readFromAFileThatJustFillsTheRing(t *testing.T, n way) {
	client, server := pair(t, n)
	content := testnet.Payload{Seed: 42, Size: rdmanet.Inspect(client).RingSize}
	require.Positive(t, content.Size)
	path := filepath.Join(t.TempDir(), "content")
	require.NoError(t, os.WriteFile(path, content.Bytes(), 0o600))
	file, err := os.Open(path)
	require.NoError(t, err)
	defer file.Close()

	require.NoError(t, client.SetWriteDeadline(time.Now().Add(testnet.Patience/3)))
	copied, err := io.Copy(client, file)
	require.NoError(t, err)
	require.EqualValues(t, content.Size, copied)
	require.NoError(t, errors.Join(client.CloseWrite(), content.VerifyAll(server)))
}
