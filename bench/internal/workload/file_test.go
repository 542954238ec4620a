package workload

import (
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/bench/internal/payload"
)

func TestAWrongDownloadIsNoticed(t *testing.T) {
	want := payload.New(100_000).Next()
	flipped := slices.Clone(want)
	flipped[54_321] ^= 1
	download := func(body []byte) error {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(body) }))
		defer server.Close()
		client, err := keepAlive(func() (net.Conn, error) { return net.Dial("tcp", server.Listener.Addr().String()) }, 1)
		require.NoError(t, err)
		defer client.CloseIdleConnections()
		return (&downloader{client: client, want: want, buf: make([]byte, copyBuffer)}).Call()
	}
	assert.NoError(t, download(want))
	for name, body := range map[string][]byte{"flipped": flipped, "short": want[:len(want)-1], "long": append(slices.Clone(want), 7)} {
		assert.ErrorIs(t, download(body), payload.ErrCorrupt, name)
	}
}
