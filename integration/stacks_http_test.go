package integration

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/go-rdma/rdma/internal/testkit/testnet"
)

var (
	servedFile = testnet.Payload{Seed: 50, Size: 2*mib + 11}
	// afterHijack is what each side sends once HTTP has let go of the connection.
	afterHijack = testnet.Payload{Seed: 51, Size: 300 * kib}
)

func serveHTTP(l net.Listener) error  { return serveSite(l, (*httptest.Server).Start) }
func serveHTTPS(l net.Listener) error { return serveSite(l, startTLS) }

// startTLS starts s and prints its certificate.
func startTLS(s *httptest.Server) {
	s.TLS = &tls.Config{NextProtos: []string{"h2", "http/1.1"}, MinVersion: tls.VersionTLS13}
	s.StartTLS()
	fmt.Println(base64.StdEncoding.EncodeToString(s.Certificate().Raw))
}

// serveSite serves every version of HTTP until the process is killed.
func serveSite(l net.Listener, start func(*httptest.Server)) error {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /file", serveFile)
	mux.HandleFunc("GET /hijack", hijack)
	mux.HandleFunc("POST /echo", func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		_, _ = w.Write(body)
	})
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	protocols.SetHTTP2(true)
	protocols.SetUnencryptedHTTP2(true)
	start(&httptest.Server{
		Listener: l,
		Config:   &http.Server{Handler: mux, Protocols: &protocols, ReadHeaderTimeout: testnet.Patience},
	})
	select {}
}

// serveFile makes the file anew for each request, so that a killed server
// leaves none behind.
func serveFile(w http.ResponseWriter, r *http.Request) {
	file, err := os.CreateTemp("", "served")
	if err == nil {
		defer os.Remove(file.Name())
		err = errors.Join(servedFile.Send(file), file.Close())
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	http.ServeFile(w, r, file.Name())
}

func hijack(w http.ResponseWriter, _ *http.Request) {
	c, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	defer c.Close()
	if write(c, []byte("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")) == nil {
		echo(c)
	}
}

func everyHTTPVersionWorks(t *testing.T, r route) {
	var cleartextHTTP2 http.Protocols
	cleartextHTTP2.SetUnencryptedHTTP2(true)
	for _, c := range []struct {
		name      string
		secure    bool
		transport *http.Transport
		proto     string
	}{
		{"HTTP1", false, &http.Transport{}, "HTTP/1.1"},
		{"HTTP2", false, &http.Transport{Protocols: &cleartextHTTP2}, "HTTP/2.0"},
		// A DialContext alone switches HTTP/2 off.
		{"HTTP1WithTLS", true, &http.Transport{}, "HTTP/1.1"},
		{"HTTP2WithTLS", true, &http.Transport{ForceAttemptHTTP2: true}, "HTTP/2.0"},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := startSite(t, r, c.secure, c.transport, c.proto)
			require.NoError(t, s.echo(t, testnet.Payload{}))
			s.requireOneConn(t)
			s.requireEchoes(t)
			s.requireFile(t)
			if c.proto == "HTTP/1.1" {
				s.requireHijack(t)
			} else {
				s.requireOneConn(t)
			}
		})
	}
}

// site is a web server in another process, and a client of it.
type site struct {
	*remote
	transport *http.Transport
	url       string
	proto     string
}

func startSite(t *testing.T, r route, secure bool, transport *http.Transport, proto string) site {
	t.Helper()
	s := site{transport: transport, proto: proto}
	if secure {
		s.remote = r.serve(t, serveHTTPS)
		s.url = "https://" + s.address
		der, err := base64.StdEncoding.DecodeString(s.Line(t))
		require.NoError(t, err)
		certificate, err := x509.ParseCertificate(der)
		require.NoError(t, err)
		roots := x509.NewCertPool()
		roots.AddCert(certificate)
		transport.TLSClientConfig = &tls.Config{RootCAs: roots, ServerName: certificate.DNSNames[0], MinVersion: tls.VersionTLS13}
	} else {
		s.remote = r.serve(t, serveHTTP)
		s.url = "http://" + s.address
	}
	transport.DialContext = s.dialContext
	transport.MaxConnsPerHost = 1
	t.Cleanup(transport.CloseIdleConnections)
	return s
}

// do makes a request, which must get the given status in the site's protocol.
func (s site) do(t *testing.T, method, path string, header http.Header, body []byte, status int) (io.ReadCloser, error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
	t.Cleanup(cancel)
	request, err := http.NewRequestWithContext(ctx, method, s.url+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	maps.Copy(request.Header, header)
	response, err := s.transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	assert.Equal(t, s.proto, response.Proto)
	assert.Equal(t, status, response.StatusCode)
	return response.Body, nil
}

func (s site) echo(t *testing.T, payload testnet.Payload) error {
	t.Helper()
	body, err := s.do(t, http.MethodPost, "/echo", nil, payload.Bytes(), http.StatusOK)
	if err != nil {
		return err
	}
	defer body.Close()
	return payload.VerifyAll(body)
}

// requireEchoes makes many requests at once on the one connection: in turn on
// HTTP/1.1, side by side on HTTP/2.
func (s site) requireEchoes(t *testing.T) {
	t.Helper()
	var requests errgroup.Group
	for bits := range 21 {
		requests.Go(func() error { return s.echo(t, testnet.Payload{Seed: uint64(bits), Size: 1<<bits + bits}) })
	}
	require.NoError(t, requests.Wait())
}

func (s site) requireFile(t *testing.T) {
	t.Helper()
	whole, err := s.do(t, http.MethodGet, "/file", nil, nil, http.StatusOK)
	require.NoError(t, err)
	defer whole.Close()
	require.NoError(t, servedFile.VerifyAll(whole))

	part, err := s.do(t, http.MethodGet, "/file", http.Header{"Range": {"bytes=1001-70000"}}, nil, http.StatusPartialContent)
	require.NoError(t, err)
	defer part.Close()
	got, err := io.ReadAll(part)
	require.NoError(t, err)
	require.True(t, bytes.Equal(servedFile.Bytes()[1001:70001], got), "the range is wrong")
}

func (s site) requireHijack(t *testing.T) {
	t.Helper()
	upgrade := http.Header{"Connection": {"Upgrade"}, "Upgrade": {"echo"}}
	body, err := s.do(t, http.MethodGet, "/hijack", upgrade, nil, http.StatusSwitchingProtocols)
	require.NoError(t, err)
	defer body.Close()
	stream, ok := body.(io.ReadWriteCloser)
	require.True(t, ok, "the body of an upgrade is a %T", body)
	require.NoError(t, await(t, start(func() error { return duplex(stream, afterHijack, afterHijack) })))
	s.requireOneConn(t)
}
