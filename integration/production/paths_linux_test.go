package production

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/interop/grpc_testing"

	"github.com/go-rdma/rdma/grpcdial"
	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

type echoService struct {
	grpc_testing.UnimplementedTestServiceServer
}

func (echoService) FullDuplexCall(s grpc_testing.TestService_FullDuplexCallServer) error {
	for {
		request, err := s.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = s.Send(&grpc_testing.StreamingOutputCallResponse{Payload: request.GetPayload()})
		}
		if err != nil {
			return err
		}
	}
}

// streamServerRole prints the addresses of an echo server and of a gRPC one.
func streamServerRole(args []string) error {
	plain, err := listenAndServe(args[0], echoAll)
	if err != nil {
		return err
	}
	l, err := rdmanet.Listen("tcp", net.JoinHostPort(args[0], "0"))
	if err != nil {
		return err
	}
	fmt.Println(l.Addr())
	server := grpc.NewServer()
	grpc_testing.RegisterTestServiceServer(server, echoService{})
	go func() { _ = server.Serve(l) }() // its streams outlive the listener
	return commands{"unlisten": func(string) string { return outcome(errors.Join(plain.Close(), l.Close())) }}.serve()
}

// streamsRole keeps a duplex stream and a gRPC stream busy, and checks every byte.
func streamsRole(args []string) error {
	duplex, err := rdmanet.Dial("tcp", args[0])
	if err != nil {
		return err
	}
	cc, err := grpc.NewClient(args[1], grpcdial.Option(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	call, err := grpc_testing.NewTestServiceClient(cc).FullDuplexCall(context.Background())
	if err != nil {
		return err
	}

	size, pause := 100_000, time.Duration(0)
	if lab.Emulated() {
		size, pause = 20_000, 400*time.Millisecond // so that several such processes fit into a guest
	}
	var rounds [2]atomic.Uint64
	var stop atomic.Bool
	running, failed := errgroup.WithContext(context.Background())
	for i, round := range []func(testnet.Payload) error{
		func(p testnet.Payload) error { return echo(duplex, p) },
		func(p testnet.Payload) error { return echoMessage(call, p.Bytes()) },
	} {
		running.Go(func() (err error) {
			for err == nil && !stop.Load() {
				seed := rounds[i].Load()
				err = round(testnet.Payload{Seed: seed, Size: size + int(seed)})
				rounds[i].Add(1)
				time.Sleep(pause)
			}
			return err
		})
	}
	return commands{
		"progress": func(string) string {
			for i := range rounds {
				for want := rounds[i].Load() + 2; rounds[i].Load() < want && failed.Err() == nil; {
					time.Sleep(5 * time.Millisecond)
				}
			}
			return outcome(context.Cause(failed))
		},
		"finish": func(string) string {
			stop.Store(true)
			err := errors.Join(running.Wait(), duplex.(rdmanet.Conn).CloseWrite(), testnet.Payload{}.VerifyAll(duplex), call.CloseSend())
			if _, end := call.Recv(); !errors.Is(end, io.EOF) {
				err = errors.Join(err, fmt.Errorf("the gRPC stream ended in %w", end))
			}
			return outcome(err)
		},
		"inspect": func(string) string {
			info := rdmanet.Inspect(duplex)
			return fmt.Sprint(info.Transport, " ", info.Code, " ", info.Moved, " ", info.Returns)
		},
		"redial": func(string) string {
			c, err := rdmanet.Dial("tcp", args[0])
			if err != nil {
				return outcome(err)
			}
			defer c.Close()
			return fmt.Sprint(rdmanet.Inspect(c).Transport, " ", outcome(echo(c, testnet.Payload{Size: 5000})))
		},
	}.serve()
}

func echoMessage(call grpc_testing.TestService_FullDuplexCallClient, body []byte) error {
	if err := call.Send(&grpc_testing.StreamingOutputCallRequest{Payload: &grpc_testing.Payload{Body: body}}); err != nil {
		return err
	}
	response, err := call.Recv()
	if err == nil && !bytes.Equal(body, response.GetPayload().GetBody()) {
		err = errors.New("the gRPC stream changed a message")
	}
	return err
}

// streams is a duplex stream and a gRPC stream between two processes.
type streams struct {
	client, server *lab.Process
	transport      rdmanet.Transport
}

// startStreams returns once both streams are running on the transport.
func startStreams(t *testing.T, from, to lab.Host, at netip.Addr, on rdmanet.Transport, env ...string) streams {
	t.Helper()
	env = append([]string{"RDMANET_SETUP_TIMEOUT=20s", "RDMANET_RING_SIZE=16K", "RDMANET_TRANSPORTS=tcp," + on.String()}, env...)
	s := streams{server: to.Start(t, "streamServer", lab.Options{Args: []string{at.String()}, Env: env}), transport: on}
	s.client = from.Start(t, "streams", lab.Options{Args: []string{s.server.Line(t), s.server.Line(t)}, Env: env})
	require.Equal(t, "ok", ask(t, s.client, "progress"))
	s.requireOn(t, on)
	return s
}

// awaitOn waits until both processes say that both streams are on the transport.
func (s streams) awaitOn(t *testing.T, on rdmanet.Transport) {
	t.Helper()
	open := map[rdmanet.Transport]string{rdmanet.SharedMemory: "2 0 0", rdmanet.RDMA: "0 2 0", rdmanet.TCP: "0 0 2"}[on]
	await(t, s.client, "open", open)
	await(t, s.server, "open", open)
}

// requireOn also requires that their bytes go that way, and no other.
func (s streams) requireOn(t *testing.T, on rdmanet.Transport) {
	t.Helper()
	s.awaitOn(t, on)
	others := "besides " + on.String()
	var before, after string
	for range 5 { // the first rounds may have begun on the last path
		before = ask(t, s.client, others)
		require.Equal(t, "ok", ask(t, s.client, "progress"))
		if after = ask(t, s.client, others); after == before {
			break
		}
	}
	require.Equal(t, before, after, "bytes that did not go by %v", on)
}

// Whether loss is bad enough for a move is chance. The bytes are not.
func TestRDMAStreamsSurviveLoss(t *testing.T) {
	for _, percent := range []float64{1, 10} {
		t.Run(fmt.Sprint(percent), func(t *testing.T) {
			here, peer := lab.Guests(t)
			client := startStreams(t, here, peer, peer.Addr(), rdmanet.RDMA).client
			here.Lossy(t, percent)
			peer.Lossy(t, percent)
			require.Equal(t, "ok", ask(t, client, "progress"))
			require.Equal(t, "ok", ask(t, client, "finish"))
			t.Log("moves:", ask(t, client, "moves"))
		})
	}
}

// After its Write the sender makes no call at all, and the receiver sends nothing.
func TestRDMALastWriteOfAnIdleConnectionArrives(t *testing.T) {
	leak.Check(t)
	_, peer := lab.Guests(t)
	server, address := startEcho(t, peer, lab.Options{})
	c, err := (&rdmanet.Dialer{Config: rdmanet.Config{SetupTimeout: testnet.Patience}}).Dial("tcp", address)
	testnet.RDMA(t).Adopt(t, c, err)

	peer.CutRoCE(t)
	last := testnet.Payload{Seed: 1, Size: 40}
	_, err = c.Write(last.Bytes())
	require.NoError(t, err)
	await(t, server, "open", "0 0 1")
	require.NoError(t, last.Verify(c))
	t.Log("stall:", rdmanet.Inspect(c).Stall)
}
