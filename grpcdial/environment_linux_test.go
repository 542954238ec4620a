package grpcdial_test

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/dns/dnsmessage"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/go-rdma/rdma/grpcdial"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

// inOwnProcess reports whether the test has a process to itself, and otherwise runs it in
// one. Package net/http reads the proxy's variables once.
func inOwnProcess(t *testing.T) bool {
	t.Helper()
	if os.Getenv("GRPCDIAL_TEST") == t.Name() {
		return true
	}
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.timeout="+testnet.Patience.String(),
		"-test.run=^"+strings.ReplaceAll(t.Name(), "/", "$/^")+"$")
	cmd.Env = append(os.Environ(), "GRPCDIAL_TEST="+t.Name(), "GORACE=atexit_sleep_ms=0",
		"HTTPS_PROXY=", "https_proxy=", "NO_PROXY=", "no_proxy=")
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Contains(t, string(output), "--- PASS: "+t.Name())
	return false
}

// serveNames makes every name under "db." stand for 0.0.0.0, which reaches this host
// and yet, unlike a loopback address, is not exempt from proxies. No other name exists.
func serveNames(t *testing.T) {
	socket, err := net.ListenPacket("udp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = socket.Close() })
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("udp", socket.LocalAddr().String())
	}}
	go func() {
		for packet := make([]byte, 1500); ; {
			n, from, err := socket.ReadFrom(packet)
			var m dnsmessage.Message
			if err != nil || m.Unpack(packet[:n]) != nil {
				return
			}
			m.Response, m.Authoritative = true, true
			if q := m.Questions[0]; !strings.HasPrefix(q.Name.String(), "db.") {
				m.RCode = dnsmessage.RCodeNameError
			} else if q.Type == dnsmessage.TypeA {
				m.Answers = []dnsmessage.Resource{{Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class}, Body: &dnsmessage.AResource{}}}
			}
			answer, _ := m.Pack()
			_, _ = socket.WriteTo(answer, from)
		}
	}()
}

// serveProxy gives the answer to every request, and then connects it to server, whatever
// it asked for. The channel gets each request.
func serveProxy(t *testing.T, answer string, server net.Addr) (address string, requests <-chan string) {
	l, seen := testnet.Plain().Listener(t), make(chan string, 100)
	tunnel := func(c net.Conn) {
		defer c.Close()
		request, err := http.ReadRequest(bufio.NewReader(c))
		if err != nil {
			return
		}
		seen <- fmt.Sprint(request.Method, " ", request.RequestURI, " ", request.Header)
		upstream, err := net.Dial("tcp", server.String())
		if err != nil {
			return
		}
		defer upstream.Close()
		// The server's first bytes go out in one write with the answer.
		first := make([]byte, 9)
		n, _ := io.ReadFull(upstream, first)
		_, _ = c.Write(append([]byte(answer), first[:n]...))
		go func() { _, _ = io.Copy(c, upstream) }()
		_, _ = io.Copy(upstream, c)
	}
	go func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			go tunnel(c)
		}
	}()
	return l.Addr().String(), seen
}

func TestProxyIsUsedAsByGRPC(t *testing.T) {
	testnet.SharedMemory(t)
	const (
		proxy   = "HTTPS_PROXY=http://PROXY "
		refusal = "HTTP/1.1 407 Who\r\nContent-Length: 11\r\n\r\nask the NOC"
	)
	for name, c := range map[string]struct {
		environment, target, answer string
		// direct says that no proxy may be asked. gRPC before 1.71 asks one for a name that it has resolved.
		direct bool
	}{
		"none":                 {target: "db.test:PORT", direct: true},
		"for plain HTTP":       {environment: "HTTP_PROXY=http://PROXY", target: "db.test:PORT", direct: true},
		"name":                 {environment: proxy, target: "db.test:PORT"},
		"name without port":    {environment: proxy, target: "db.test"},
		"name the proxy knows": {environment: proxy, target: "hidden.test:PORT"},
		"passed through":       {environment: proxy, target: "passthrough:///hidden.test:PORT"},
		"IPv6 without port":    {environment: proxy, target: "dns:///::"},
		"loopback":             {environment: proxy, target: "127.0.0.1:PORT", direct: true},
		"empty host":           {environment: proxy, target: "dns:///:PORT", direct: true},
		"lower case":           {environment: "https_proxy=PROXY", target: "db.test:PORT"},
		"both cases":           {environment: proxy + "https_proxy=127.0.0.1:PORT", target: "db.test:PORT"},
		"credentials":          {environment: "HTTPS_PROXY=http://a%40b:c%3Ad@PROXY", target: "db.test:PORT"},
		"no password":          {environment: "HTTPS_PROXY=http://a@PROXY", target: "db.test:PORT"},
		"exempt name":          {environment: proxy + "NO_PROXY=.test", target: "db.test:PORT", direct: true},
		"exempt in lower case": {environment: proxy + "no_proxy=db.test:PORT", target: "passthrough:///db.test:PORT", direct: true},
		"exempt address":       {environment: proxy + "NO_PROXY=0.0.0.0/8", target: "0.0.0.0:PORT", direct: true},
		"address of the name":  {environment: proxy + "NO_PROXY=0.0.0.0/8", target: "db.test:PORT"},
		"all exempt":           {environment: proxy + "NO_PROXY=*", target: "db.test:PORT", direct: true},
		"other name exempt":    {environment: proxy + "NO_PROXY=.example", target: "db.test:PORT"},
		"address among names":  {environment: proxy + "NO_PROXY=.example", target: "passthrough:///0.0.0.0:PORT"},
		"answer with a body":   {environment: proxy, target: "db.test:PORT", answer: "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"},
		"refusal":              {environment: proxy, target: "db.test:PORT", answer: refusal},
	} {
		t.Run(name, func(t *testing.T) {
			if !inOwnProcess(t) {
				return
			}
			serveNames(t)
			l := testnet.SharedMemory(t).Listener(t)
			seen := serve(t, l)
			address, requests := serveProxy(t, cmp.Or(c.answer, "HTTP/1.1 200 OK\r\n\r\n"), l.Addr())
			fill := strings.NewReplacer("PROXY=", "PROXY=", "PROXY", address, "PORT", fmt.Sprint(l.Addr().(*net.TCPAddr).Port)).Replace
			for variable := range strings.FieldsSeq(fill(c.environment)) {
				key, value, _ := strings.Cut(variable, "=")
				t.Setenv(key, value)
			}
			call := func(option grpc.DialOption) (request string, transport rdmanet.Transport, err error) {
				_, err = connect(t, fill(c.target), option).Check(t.Context(), &grpc_health_v1.HealthCheckRequest{})
				if err == nil {
					transport = (<-seen).Transport
				}
				for len(requests) > 0 {
					request = <-requests
				}
				return request, transport, err
			}

			request, transport, err := call(grpcdial.Option())
			wantRequest, _, wantErr := call(grpc.EmptyDialOption{})
			require.Equal(t, wantErr == nil, err == nil, "gRPC: %v\nours: %v", wantErr, err)
			if c.direct {
				assert.Empty(t, request)
				assert.Equal(t, rdmanet.SharedMemory, transport)
				if name == "exempt name" && strings.HasPrefix(wantRequest, "CONNECT 0.0.0.0:") {
					return
				}
			}
			assert.Equal(t, wantRequest, request)
			if c.answer == refusal {
				require.ErrorContains(t, wantErr, "ask the NOC")
				require.ErrorContains(t, err, "ask the NOC")
			}
		})
	}
}

func TestAnotherDialerGetsResolvedAddresses(t *testing.T) {
	if !inOwnProcess(t) {
		return
	}
	serveNames(t)
	t.Setenv("HTTPS_PROXY", testnet.Plain().Listener(t).Addr().String())
	l := testnet.Plain().Listener(t)
	serve(t, l)
	check(t, connect(t, "db.test:7", grpc.WithContextDialer(func(_ context.Context, address string) (net.Conn, error) {
		assert.Equal(t, "0.0.0.0:7", address)
		return net.Dial("tcp", l.Addr().String())
	})))
}
