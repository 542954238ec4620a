package rdmahttp_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"reflect"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmahttp"
	"github.com/go-rdma/rdma/rdmanet"
)

func TestMain(m *testing.M) { lab.Main(m, nil) }

// start runs a server that answers with the protocol and the transport.
func start(t *testing.T, server *http.Server, serve func() error) (address string) {
	leak.Check(t)
	testnet.SharedMemory(t)
	t.Setenv("RDMANET_SETUP_TIMEOUT", "20s")
	listening, done := make(chan net.Addr, 1), make(chan error, 1)
	server.Addr = "127.0.0.1:0"
	server.BaseContext = func(l net.Listener) context.Context { listening <- l.Addr(); return context.Background() }
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Proto, " ", rdmahttp.Inspect(r).Transport)
	})
	go func() { done <- serve() }()
	t.Cleanup(func() {
		assert.NoError(t, server.Close())
		assert.ErrorIs(t, <-done, http.ErrServerClosed)
	})
	return (<-listening).String()
}

func get(t *testing.T, client *http.Client, url string) string {
	t.Helper()
	defer client.CloseIdleConnections()
	response, err := client.Get(url)
	require.NoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	return string(body)
}

func TestPlainHTTP(t *testing.T) {
	server := new(http.Server)
	url := "http://" + start(t, server, func() error { return rdmahttp.ListenAndServe(server) })
	assert.Equal(t, "HTTP/1.1 shm", get(t, rdmahttp.NewClient(), url))
	assert.Equal(t, "HTTP/1.1 tcp", get(t, &http.Client{Transport: new(http.Transport)}, url))
	tcpOnly := &rdmanet.Dialer{Config: testnet.Config(rdmanet.TCP)}
	assert.Equal(t, "HTTP/1.1 tcp", get(t, &http.Client{Transport: rdmahttp.NewTransport(tcpOnly)}, url))
}

func TestTLSKeepsHTTP2(t *testing.T) {
	keys := httptest.NewTLSServer(nil)
	keys.Close()
	server := &http.Server{TLSConfig: &tls.Config{Certificates: keys.TLS.Certificates}}
	url := "https://" + start(t, server, func() error { return rdmahttp.ListenAndServeTLS(server, "", "") })
	transport := rdmahttp.NewTransport(nil)
	transport.TLSClientConfig = keys.Client().Transport.(*http.Transport).TLSClientConfig.Clone()
	assert.Equal(t, "HTTP/2.0 shm", get(t, &http.Client{Transport: transport}, url))
}

func TestTransportHasTheUsualDefaults(t *testing.T) {
	usual := http.DefaultTransport.(*http.Transport).Clone()
	usual.MaxIdleConnsPerHost = usual.MaxIdleConns
	want, got := reflect.ValueOf(usual).Elem(), reflect.ValueOf(rdmahttp.NewTransport(nil)).Elem()
	for i := range want.NumField() {
		field, value := want.Type().Field(i), want.Field(i)
		if ours := got.FieldByIndex(field.Index); field.IsExported() && value.Kind() == reflect.Func {
			assert.Equal(t, value.IsNil(), ours.IsNil(), field.Name)
		} else if field.IsExported() && field.Name != "TLSClientConfig" && field.Name != "TLSNextProto" { // which use fills in
			assert.Equal(t, value.Interface(), ours.Interface(), field.Name)
		}
	}
}

func TestErrorsAreThoseOfNetHTTP(t *testing.T) {
	leak.Check(t)
	require.EqualError(t, rdmahttp.ListenAndServe(&http.Server{Addr: "no port"}), http.ListenAndServe("no port", nil).Error()) //nolint:staticcheck // The address is meant to be wrong.
	require.EqualError(t, rdmahttp.ListenAndServeTLS(&http.Server{Addr: "127.0.0.1:0"}, "missing", "missing"),
		http.ListenAndServeTLS("127.0.0.1:0", "missing", "missing", nil).Error())
	assert.Equal(t, rdmanet.ReasonUnmanaged, rdmahttp.Inspect(new(http.Request)).Code)
}
