package rdmahttp_test

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmahttp"
	"github.com/go-rdma/rdma/rdmanet"
)

func set[T any](t *testing.T, variable *T, value T) {
	was := *variable
	*variable = value
	t.Cleanup(func() { *variable = was })
}

// startTLS runs a server as start does, and returns the settings that trust it.
func startTLS(t *testing.T) (url string, trust func() *tls.Config) {
	keys := httptest.NewTLSServer(nil)
	keys.Close()
	server := &http.Server{TLSConfig: &tls.Config{Certificates: keys.TLS.Certificates}}
	url = "https://" + start(t, server, func() error { return rdmahttp.ListenAndServeTLS(server, "", "") })
	roots := keys.Client().Transport.(*http.Transport).TLSClientConfig.RootCAs
	return url, func() *tls.Config { return &tls.Config{RootCAs: roots} }
}

func TestServerWhosePortIsTakenFailsAsInNetHTTP(t *testing.T) {
	address := testnet.Plain().Listener(t).Addr().String()
	for _, shutDown := range []bool{false, true} {
		server := &http.Server{Addr: address}
		if shutDown {
			require.NoError(t, server.Shutdown(t.Context()))
		}
		assert.Equal(t, server.ListenAndServe(), rdmahttp.ListenAndServe(server))
		assert.Equal(t, server.ListenAndServeTLS("", ""), rdmahttp.ListenAndServeTLS(server, "", ""))
	}
}

func TestServerThatDoesNotStartFreesItsPort(t *testing.T) {
	l := testnet.Plain().Listener(t)
	require.NoError(t, l.Close())
	server := &http.Server{Addr: l.Addr().String()}
	require.Error(t, rdmahttp.ListenAndServeTLS(server, "missing", "missing"))
	require.NoError(t, server.Close())
	require.ErrorIs(t, rdmahttp.ListenAndServe(server), http.ErrServerClosed)
	l, err := net.Listen("tcp", server.Addr)
	require.NoError(t, err)
	assert.NoError(t, l.Close())
}

func TestReplacedDefaultTransportKeepsItsProtocol(t *testing.T) {
	url, trust := startTLS(t)
	var both http.Protocols
	both.SetHTTP1(true)
	both.SetHTTP2(true)
	for name, c := range map[string]struct {
		transport *http.Transport
		want      string
	}{
		"forced":     {&http.Transport{TLSClientConfig: trust(), ForceAttemptHTTP2: true}, "HTTP/2.0"},
		"listed":     {&http.Transport{TLSClientConfig: trust(), Protocols: &both}, "HTTP/2.0"},
		"not forced": {&http.Transport{TLSClientConfig: trust()}, "HTTP/1.1"},
		"off": {&http.Transport{
			TLSClientConfig: trust(), ForceAttemptHTTP2: true, TLSNextProto: map[string]func(string, *tls.Conn) http.RoundTripper{},
		}, "HTTP/1.1"},
	} {
		t.Run(name, func(t *testing.T) {
			set[http.RoundTripper](t, &http.DefaultTransport, c.transport)
			assert.Equal(t, c.want+" shm", get(t, rdmahttp.NewClient(), url))
			assert.Equal(t, c.want+" tcp", get(t, http.DefaultClient, url))
		})
	}
	t.Run("zero", func(t *testing.T) {
		original := new(http.Transport)
		set[http.RoundTripper](t, &http.DefaultTransport, original)
		ours := rdmahttp.NewTransport(nil)
		original.TLSClientConfig.RootCAs, ours.TLSClientConfig.RootCAs = trust().RootCAs, trust().RootCAs
		assert.Equal(t, "HTTP/2.0 shm", get(t, &http.Client{Transport: ours}, url))
		assert.Equal(t, "HTTP/2.0 tcp", get(t, http.DefaultClient, url))
	})
}

func TestHTTP2CanBeSwitchedOff(t *testing.T) {
	url, trust := startTLS(t)
	transport := rdmahttp.NewTransport(nil)
	transport.TLSClientConfig.RootCAs = trust().RootCAs
	transport.ForceAttemptHTTP2 = false
	assert.Equal(t, "HTTP/1.1 shm", get(t, &http.Client{Transport: transport}, url))
}

type refusing struct{ err error }

func (r refusing) RoundTrip(*http.Request) (*http.Response, error) { return nil, r.err }

func TestProgramsOwnWayToConnectStays(t *testing.T) {
	url, _ := startTLS(t)
	forbidden := errors.New("forbidden by the program")
	guard := &net.Dialer{Control: func(string, string, syscall.RawConn) error { return forbidden }}
	for name, transport := range map[string]http.RoundTripper{
		"DialContext":    &http.Transport{DialContext: guard.DialContext},
		"Dial":           &http.Transport{Dial: guard.Dial},
		"DialTLSContext": &http.Transport{DialTLSContext: guard.DialContext},
		"DialTLS":        &http.Transport{DialTLS: guard.Dial},
		"RoundTripper":   refusing{forbidden},
	} {
		for place, variable := range map[string]*http.RoundTripper{"transport": &http.DefaultTransport, "client": &http.DefaultClient.Transport} {
			t.Run(name+" of the default "+place, func(t *testing.T) {
				set(t, variable, transport)
				for _, client := range []*http.Client{http.DefaultClient, rdmahttp.NewClient()} {
					_, err := client.Get(url)
					assert.ErrorIs(t, err, forbidden)
				}
			})
		}
	}
}

func TestChangedDefaultsCarryOver(t *testing.T) {
	server := new(http.Server)
	url := "http://" + start(t, server, func() error { return rdmahttp.ListenAndServe(server) })
	set(t, &http.DefaultClient.Timeout, time.Hour)
	set(t, &http.DefaultTransport.(*http.Transport).MaxConnsPerHost, 7)
	client := rdmahttp.NewClient()
	assert.Equal(t, time.Hour, client.Timeout)
	assert.Equal(t, 7, client.Transport.(*http.Transport).MaxConnsPerHost)
	assert.Equal(t, "HTTP/1.1 shm", get(t, client, url))

	set[http.RoundTripper](t, &http.DefaultTransport, refusing{errors.ErrUnsupported})
	assert.Equal(t, "HTTP/1.1 shm", get(t, &http.Client{Transport: rdmahttp.NewTransport(nil)}, url))
}

func TestDialerGetsTheUsualTimeoutUnlessItHasOne(t *testing.T) {
	address := testnet.Plain().Listener(t).Addr().String()
	for timeout, want := range map[time.Duration]time.Duration{0: 30 * time.Second, time.Hour: time.Hour} {
		var deadline time.Time
		d := &rdmanet.Dialer{Net: net.Dialer{Timeout: timeout}}
		d.Net.ControlContext = func(ctx context.Context, _, _ string, _ syscall.RawConn) error {
			deadline, _ = ctx.Deadline()
			return errors.ErrUnsupported
		}
		before := time.Now()
		_, err := rdmahttp.NewTransport(d).DialContext(t.Context(), "tcp", address)
		require.ErrorIs(t, err, errors.ErrUnsupported)
		assert.WithinRange(t, deadline, before.Add(want), time.Now().Add(want))
	}
}
