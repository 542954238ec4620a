package grpcdial

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

// throughProxy dials a remote address while a proxy gives the answer, or ends the
// dial's context if there is none. The dialer can reach nothing but the proxy.
func throughProxy(t *testing.T, answer string) (net.Conn, error) {
	l := testnet.Plain().Listener(t)
	proxy := &url.URL{User: url.UserPassword("user", "secret"), Host: l.Addr().String()}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	go func() {
		c, err := l.Accept()
		if err != nil {
			return
		}
		defer c.Close()
		if request, err := http.ReadRequest(bufio.NewReader(c)); assert.NoError(t, err) {
			assert.Equal(t, "CONNECT 192.0.2.7:443", request.Method+" "+request.RequestURI)
			assert.Equal(t, "Basic dXNlcjpzZWNyZXQ=", request.Header.Get("Proxy-Authorization"))
		}
		if answer == "" {
			cancel()
			_, _ = io.Copy(io.Discard, c)
		}
		_, _ = io.WriteString(c, answer)
	}()
	d := &rdmanet.Dialer{Config: testnet.Config(rdmanet.TCP)}
	d.Net.Control = func(_, address string, _ syscall.RawConn) error {
		if address != l.Addr().String() {
			return errors.New("the dial went round the proxy")
		}
		return nil
	}
	return dialThrough(ctx, d, proxy, "192.0.2.7:443")
}

func TestTunnelKeepsTheServersFirstBytes(t *testing.T) {
	leak.Check(t)
	c, err := throughProxy(t, "HTTP/1.1 200 OK\r\nVia: test\r\n\r\nsettings")
	require.NoError(t, err)
	defer c.Close()
	got, err := io.ReadAll(c)
	require.NoError(t, err)
	assert.Equal(t, "settings", string(got))
}

func TestFailedTunnelSaysWhy(t *testing.T) {
	leak.Check(t)
	_, err := throughProxy(t, "HTTP/1.1 403 Forbidden\r\n\r\n")
	require.ErrorContains(t, err, "403 Forbidden")
	assert.NotContains(t, err.Error(), "secret")
	_, err = throughProxy(t, "")
	assert.ErrorIs(t, err, context.Canceled)
}
