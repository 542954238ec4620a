package rdmahttp_test

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmahttp"
)

// burst has so many requests open at once. Each keeps its connection until its body is read.
func burst(t *testing.T, client *http.Client, url string, requests int) {
	t.Helper()
	var bodies []io.ReadCloser
	for range requests {
		response, err := client.Get(url)
		require.NoError(t, err)
		bodies = append(bodies, response.Body)
	}
	for _, body := range bodies {
		transport, err := io.ReadAll(body)
		require.NoError(t, err)
		require.NoError(t, body.Close())
		require.Equal(t, "shm", string(transport))
	}
}

func TestBurstsReuseTheirConnections(t *testing.T) {
	const bursts, requests = 3, 12
	for name, c := range map[string]struct{ inAll, perHost, kept int }{
		"defaults":         {100, 0, requests},
		"no limit":         {0, 0, requests},
		"limit in all":     {5, 0, 5},
		"limit for a host": {100, http.DefaultMaxIdleConnsPerHost, 2},
		"none for a host":  {100, -1, 0},
	} {
		t.Run(name, func(t *testing.T) {
			leak.Check(t)
			l := testnet.SharedMemory(t).Listener(t)
			t.Setenv("RDMANET_SETUP_TIMEOUT", "20s")
			var dials atomic.Int32
			server := &http.Server{
				Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, rdmahttp.Inspect(r).Transport) }),
				ConnState: func(_ net.Conn, state http.ConnState) {
					if state == http.StateNew {
						dials.Add(1)
					}
				},
			}
			go func() { _ = server.Serve(l) }()
			defer server.Close()

			original := http.DefaultTransport.(*http.Transport)
			set(t, &original.MaxIdleConns, c.inAll)
			set(t, &original.MaxIdleConnsPerHost, c.perHost)
			client := rdmahttp.NewClient()
			defer client.CloseIdleConnections()
			for range bursts {
				burst(t, client, "http://"+l.Addr().String(), requests)
			}
			assert.EqualValues(t, requests+(bursts-1)*(requests-c.kept), dials.Load())
			assert.Equal(t, c.perHost, original.MaxIdleConnsPerHost, "the original")
		})
	}
}
