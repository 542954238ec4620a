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
	"net/http/httputil"
	"net/url"

	"google.golang.org/grpc"

	"github.com/go-rdma/rdma/rdmanet"
)

// proxyFor returns the proxy that the environment names for an address, or nil.
// grpc-go leaves that to a custom dialer.
func proxyFor(address string) (*url.URL, error) {
	return http.ProxyFromEnvironment(&http.Request{URL: &url.URL{Scheme: "https", Host: address}})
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

// maxResponse bounds the proxy's answer.
const maxResponse = 64 << 10

func connect(c net.Conn, user *url.Userinfo, address string) error {
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Host: address}, Header: http.Header{}}
	request.Header.Set("User-Agent", "grpc-go/"+grpc.Version)
	if user != nil {
		password, _ := user.Password()
		request.Header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password)))
	}
	if err := request.Write(c); err != nil {
		return err
	}
	response, err := http.ReadResponse(bufio.NewReader(byteReader{io.LimitReader(c, maxResponse)}), request)
	if err != nil {
		return err
	}
	// Close skips a body of a declared length. Without one it reads nothing: the rest is the tunnel.
	defer response.Body.Close()
	if response.StatusCode == http.StatusOK {
		return nil
	}
	answer, err := httputil.DumpResponse(response, true)
	if err != nil {
		answer = []byte(response.Status)
	}
	return fmt.Errorf("the proxy answered %q", answer)
}

// byteReader keeps a bufio.Reader from reading ahead into the server's first bytes.
type byteReader struct{ r io.Reader }

func (b byteReader) Read(p []byte) (int, error) { return b.r.Read(p[:min(len(p), 1)]) }
