package deployments

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"math/big"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/netutil"
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/rdmanet"
)

// Wrapper is what a program puts around its listener before it calls Wrap.
type Wrapper string

const (
	embedding   Wrapper = "embedding"
	opaque      Wrapper = "opaque"
	aroundOurs  Wrapper = "around ours"
	limitOfOne  Wrapper = "limit"
	withTLS     Wrapper = "TLS"
	readsHeader Wrapper = "PROXY header"
	sendsBanner Wrapper = "banner"
)

var (
	header = []byte("PROXY TCP4 192.0.2.1 192.0.2.2 5000 443\r\n")
	banner = []byte("220 ready\r\n")
)

type embedder struct{ net.Listener }

// hider shows nothing of its listener but the three methods.
type hider struct{ inner net.Listener }

func (h hider) Accept() (net.Conn, error) { return h.inner.Accept() }
func (h hider) Addr() net.Addr            { return h.inner.Addr() }
func (h hider) Close() error              { return h.inner.Close() }

// opener uses each connection before it returns it.
type opener struct {
	net.Listener
	open func(net.Conn) error
}

func (o opener) Accept() (net.Conn, error) {
	c, err := o.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return c, o.open(c)
}

func (w Wrapper) around(l net.Listener) (net.Listener, error) {
	switch w {
	case embedding:
		return &embedder{embedder{l}}, nil
	case opaque:
		return hider{l}, nil
	case aroundOurs:
		return embedder{rdmanet.Wrap(l)}, nil
	case limitOfOne:
		return netutil.LimitListener(l, 1), nil
	case readsHeader:
		return opener{l, func(c net.Conn) error { return readExactly(c, header) }}, nil
	case sendsBanner:
		return opener{l, func(c net.Conn) error { _, err := c.Write(banner); return err }}, nil
	case withTLS:
		key, template := ed25519.NewKeyFromSeed(greeting[:ed25519.SeedSize]), &x509.Certificate{SerialNumber: big.NewInt(1)}
		der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
		return tls.NewListener(l, &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}}), err
	}
	return l, nil
}

// open is the client's part.
func (w Wrapper) open(c net.Conn) (err error) {
	switch w {
	case readsHeader:
		_, err = c.Write(header)
	case sendsBanner:
		err = readExactly(c, banner)
	}
	return err
}

func TestWrappersThatPassConnectionsOn(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		server, client := start(t, nil, mode, patient), start(t, nil, mode, patient)
		for _, w := range []Wrapper{embedding, opaque, aroundOurs} {
			address := server.listen(Socket{Address: anyPort, Wrapper: w})
			client.dial(Socket{Address: address}).requireLink()
			assert.Empty(t, server.look().ShutDoors, w)
			assert.Len(t, server.doors(), 1, w)
			server.tell("Unlisten", None{})
			assert.Empty(t, server.doors(), w)
		}
	})
}

// The client of the one with TLS speaks TLS, so the test passes only if the server does too.
func TestWrappersThatHideConnections(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		for _, w := range []Wrapper{limitOfOne, withTLS, readsHeader, sendsBanner} {
			t.Run(string(w), func(t *testing.T) {
				t.Parallel()
				server, client := start(t, nil, mode, patient), start(t, nil, mode, patient)
				first := client
				if w == readsHeader { // its first Accept waits for the client, so only a dial's own limit ends the wait
					first = start(t, nil, mode)
				}
				s := Socket{Address: server.listen(Socket{Address: anyPort, Wrapper: w}), Wrapper: w}
				for _, dialer := range []*process{first, client} {
					c := dialer.dial(s)
					c.requireReasons(server, rdmanet.ReasonWrapped, rdmanet.ReasonWrapped)
					c.close()
				}
				assert.Equal(t, []rdmanet.ReasonCode{rdmanet.ReasonWrapped}, server.look().ShutDoors)
			})
		}
	})
}

func TestALimitStillLimits(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		server, client := start(t, nil, mode, patient), start(t, nil, mode, patient)
		address := server.listen(Socket{Address: anyPort, Wrapper: limitOfOne})
		first, second := client.dial(Socket{Address: address}), client.dial(Socket{Address: address, Silent: true})
		greeted := client.rpc.Go("Node.Greet", second.ID, new(None), nil)
		first.requireTCP()
		require.Len(t, server.look().Accepted, 1)
		first.close()
		select {
		case <-greeted.Done:
			require.NoError(t, greeted.Error)
		case <-time.After(patience):
			t.Fatal("the second connection was not accepted")
		}
		second.requireTCP()
	})
}

// This is how Caddy listens, and reloads.
func TestWrappersOnASharedPort(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		first, second, client := start(t, nil, mode), start(t, nil, mode), start(t, nil, mode)
		address := first.listen(Socket{Address: anyPort, Options: reusePort, Wrapper: embedding})
		second.listen(Socket{Address: address, Options: reusePort, Wrapper: embedding})
		assert.Equal(t, []rdmanet.ReasonCode{rdmanet.ReasonSharedPort}, second.look().ShutDoors)
		for served := []int{}; !slices.Contains(served, first.pid()) || !slices.Contains(served, second.pid()); {
			served = append(served, client.dial(Socket{Address: address}).requireLink())
		}
	})
}

func TestAWrapperDoesNotHideADevice(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		n := newNetwork(t)
		onLoopback := []Option{{unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, 1}}
		server, client := start(t, n, mode), start(t, n, mode)
		for _, w := range []Wrapper{embedding, opaque} {
			address := server.listen(Socket{Address: anyPort, Options: onLoopback, Wrapper: w})
			client.dial(Socket{Address: address}).requireReasons(server, "", rdmanet.ReasonSocketOption)
		}
	})
}
