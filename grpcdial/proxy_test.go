package grpcdial

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

func setProxy(t *testing.T, proxy, noProxy string) {
	t.Setenv("https_proxy", proxy)
	t.Setenv("HTTPS_PROXY", proxy)
	t.Setenv("no_proxy", noProxy)
	t.Setenv("NO_PROXY", noProxy)
}

func TestEnvironmentChoosesTheProxy(t *testing.T) {
	for _, c := range []struct {
		noProxy, address string
		proxied          bool
	}{
		{"", "192.0.2.7:443", true},
		{"", "127.0.0.1:443", false},
		{"localhost, 10.0.0.0/8,::1,[2001:db8::1]:80,", "192.0.2.7:443", true},
		{"192.0.2.0/24", "192.0.2.7:443", false},
		{"*", "db.example:443", false},
		{".internal", "db.example:443", true},
		{".internal", "db.internal:443", false},
		{".internal", "192.0.2.7:443", false},
	} {
		setProxy(t, "http://127.0.0.1:3128", c.noProxy)
		proxy, err := proxyFor(c.address)
		require.NoError(t, err)
		assert.Equal(t, c.proxied, proxy != nil, "%+v", c)
	}
}

// throughProxy dials a remote address while a proxy gives the answer, or ends the
// dial's context if there is none. The dialer can reach nothing but the proxy.
func throughProxy(t *testing.T, answer string) (net.Conn, error) {
	l := testnet.Plain().Listener(t)
	setProxy(t, "http://user:secret@"+l.Addr().String(), "")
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
	return contextDialer(d)(ctx, "192.0.2.7:443")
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
