// Package rdmahttp runs net/http's client and server on rdmanet, with HTTP/2 and
// the other defaults as they are there, except that a client keeps more idle connections.
//
//	client := rdmahttp.NewClient()         // was http.DefaultClient
//	err := rdmahttp.ListenAndServe(server) // was server.ListenAndServe()
//
// For a listener with settings of its own, pass one from [rdmanet.ListenConfig]
// to the server's Serve method.
package rdmahttp

import (
	"cmp"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"os"

	"github.com/go-rdma/rdma/rdmanet"
)

// ListenAndServe is [http.Server.ListenAndServe] on rdmanet.
func ListenAndServe(s *http.Server) error {
	return listenAndServe(cmp.Or(s.Addr, ":http"), s.Serve, s.ListenAndServe)
}

// ListenAndServeTLS is [http.Server.ListenAndServeTLS] on rdmanet.
func ListenAndServeTLS(s *http.Server, certFile, keyFile string) error {
	return listenAndServe(cmp.Or(s.Addr, ":https"),
		func(l net.Listener) error { return s.ServeTLS(l, certFile, keyFile) },
		func() error { return s.ListenAndServeTLS(certFile, keyFile) })
}

func listenAndServe(address string, serve func(net.Listener) error, original func() error) error {
	l, err := rdmanet.Listen("tcp", address)
	if call := new(os.SyscallError); errors.As(err, &call) && call.Syscall == "bind" {
		// A server that was shut down returns ErrServerClosed although a successor has its
		// port. Only the original can tell, and otherwise it fails in the same way. If the
		// port has become free between the two calls, it serves on TCP.
		return original()
	}
	if err != nil {
		return err
	}
	defer l.Close() // the server leaves it open if the certificate does not load
	return serve(l)
}

// Inspect describes the connection on which a handler's request came. Call it
// ahead of any middleware that rewrites r.RemoteAddr.
func Inspect(r *http.Request) rdmanet.Info {
	local, _ := r.Context().Value(http.LocalAddrContextKey).(net.Addr)
	remote, _ := netip.ParseAddrPort(r.RemoteAddr)
	return rdmanet.InspectAddrs(local, net.TCPAddrFromAddrPort(remote))
}
