package grpcdial

import (
	"bufio"
	"cmp"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"

	"golang.org/x/net/http/httpproxy"

	"github.com/go-rdma/rdma/rdmanet"
)

// proxyFor returns the proxy that the environment names for an address, or nil.
// grpc-go leaves that to a custom dialer.
//
// It also resolves a name before the dialer sees it. So if NO_PROXY lists names,
// an IP address may stand for one of them, and must not go to the proxy.
func proxyFor(address string) (*url.URL, error) {
	config := httpproxy.FromEnvironment()
	if _, err := netip.ParseAddrPort(address); err == nil && listsNames(config.NoProxy) {
		return nil, nil
	}
	return config.ProxyFunc()(&url.URL{Scheme: "https", Host: address})
}

// listsNames reports whether a NO_PROXY list has a name other than localhost.
func listsNames(noProxy string) bool {
	for entry := range strings.SplitSeq(noProxy, ",") {
		entry = strings.TrimSpace(entry)
		if host, _, err := net.SplitHostPort(entry); err == nil {
			entry = host
		}
		entry, _, _ = strings.Cut(entry, "/")
		if entry != "" && !strings.EqualFold(entry, "localhost") && net.ParseIP(entry) == nil {
			return true
		}
	}
	return false
}

// dialThrough opens a tunnel to address. Like grpc-go, it speaks plain HTTP to the
// proxy, on port 443 unless the URL has another.
func dialThrough(ctx context.Context, d *rdmanet.Dialer, proxy *url.URL, address string) (net.Conn, error) {
	c, err := d.DialContext(ctx, "tcp", net.JoinHostPort(proxy.Hostname(), cmp.Or(proxy.Port(), "443")))
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = c.Close() })
	err = connect(c, proxy.User, address)
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		_ = c.Close()
		return nil, fmt.Errorf("grpcdial: reaching %s through HTTPS_PROXY %s (NO_PROXY exempts an address): %w", address, proxy.Host, err)
	}
	return c, nil
}

// maxResponse bounds the proxy's status line and headers.
const maxResponse = 64 << 10

func connect(c net.Conn, user *url.Userinfo, address string) error {
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Host: address}, Header: http.Header{}}
	if user != nil {
		password, _ := user.Password()
		request.Header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password)))
	}
	if err := request.Write(c); err != nil {
		return err
	}
	// The response's body is the tunnel, so it is neither read nor closed.
	response, err := http.ReadResponse(bufio.NewReader(byteReader{io.LimitReader(c, maxResponse)}), request)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("the proxy answered %q", response.Status)
	}
	return err
}

// byteReader keeps a bufio.Reader from reading ahead into the server's first bytes.
type byteReader struct{ r io.Reader }

func (b byteReader) Read(p []byte) (int, error) { return b.r.Read(p[:min(len(p), 1)]) }
