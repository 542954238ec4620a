// Package rdmahttp runs net/http's client and server on rdmanet, with HTTP/2 and
// the other defaults as they are there.
//
//	client := rdmahttp.NewClient()         // was http.DefaultClient
//	err := rdmahttp.ListenAndServe(server) // was server.ListenAndServe()
//
// For a listener with settings of its own, pass one from [rdmanet.ListenConfig]
// to the server's Serve method.
package rdmahttp

import (
	"cmp"
	"net"
	"net/http"
	"net/netip"
	"time"

	"github.com/go-rdma/rdma/rdmanet"
)

// NewClient returns a client like [http.DefaultClient] that dials with rdmanet.
// It has its own pool of connections, so make one and keep it.
func NewClient() *http.Client { return &http.Client{Transport: NewTransport(nil)} }

// NewTransport returns a transport like [http.DefaultTransport] that dials with d.
// A nil d means rdmanet's defaults, with net/http's dial timeout and keepalive.
func NewTransport(d *rdmanet.Dialer) *http.Transport {
	if d == nil {
		d = &rdmanet.Dialer{Net: net.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second}}
	}
	return &http.Transport{
		Proxy:                 http.ProxyFromEnvironment,
		DialContext:           d.DialContext,
		ForceAttemptHTTP2:     true, // any DialContext switches HTTP/2 off without this
		MaxIdleConns:          100,
		IdleConnTimeout:       90 * time.Second,
		TLSHandshakeTimeout:   10 * time.Second,
		ExpectContinueTimeout: time.Second,
	}
}

// ListenAndServe is [http.Server.ListenAndServe] on rdmanet.
func ListenAndServe(s *http.Server) error {
	l, err := rdmanet.Listen("tcp", cmp.Or(s.Addr, ":http"))
	if err != nil {
		return err
	}
	return s.Serve(l)
}

// ListenAndServeTLS is [http.Server.ListenAndServeTLS] on rdmanet.
func ListenAndServeTLS(s *http.Server, certFile, keyFile string) error {
	l, err := rdmanet.Listen("tcp", cmp.Or(s.Addr, ":https"))
	if err != nil {
		return err
	}
	defer l.Close() // the server leaves it open if the certificate does not load
	return s.ServeTLS(l, certFile, keyFile)
}

// Inspect describes the connection on which a handler's request came. Call it
// ahead of any middleware that rewrites r.RemoteAddr.
func Inspect(r *http.Request) rdmanet.Info {
	local, _ := r.Context().Value(http.LocalAddrContextKey).(net.Addr)
	remote, _ := netip.ParseAddrPort(r.RemoteAddr)
	return rdmanet.InspectAddrs(local, net.TCPAddrFromAddrPort(remote))
}
