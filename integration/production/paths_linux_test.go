package production

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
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
	l, err := rdmanet.Listen("tcp", net.JoinHostPort(args[0], "0"))
	if err = errors.Join(err, listenAndEcho(args[0])); err != nil {
		return err
	}
	fmt.Println(l.Addr())
	server := grpc.NewServer()
	grpc_testing.RegisterTestServiceServer(server, echoService{})
	go func() { panic(server.Serve(l)) }()
	return commands{}.serve()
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

	var rounds [2]atomic.Uint64
	var stop atomic.Bool
	streams, failed := errgroup.WithContext(context.Background())
	for i, round := range []func(testnet.Payload) error{
		func(p testnet.Payload) error { return echo(duplex, p) },
		func(p testnet.Payload) error { return echoMessage(call, p.Bytes()) },
	} {
		streams.Go(func() (err error) {
			for err == nil && !stop.Load() {
				seed := rounds[i].Load()
				err = round(testnet.Payload{Seed: seed, Size: 100_000 + int(seed)})
				rounds[i].Add(1)
			}
			return err
		})
	}
	return commands{
		"progress": func(string) string {
			for i := range rounds {
				for want := rounds[i].Load() + 3; rounds[i].Load() < want && failed.Err() == nil; {
					time.Sleep(5 * time.Millisecond)
				}
			}
			return outcome(context.Cause(failed))
		},
		"finish": func(string) string {
			stop.Store(true)
			err := errors.Join(streams.Wait(), duplex.(rdmanet.Conn).CloseWrite(), testnet.Payload{}.VerifyAll(duplex), call.CloseSend())
			if _, end := call.Recv(); !errors.Is(end, io.EOF) {
				err = errors.Join(err, fmt.Errorf("the gRPC stream ended in %w", end))
			}
			return outcome(err)
		},
		"inspect": func(string) string {
			info := rdmanet.Inspect(duplex)
			return fmt.Sprint(info.Transport, " ", info.Code, " ", info.Moved, " ", info.Stall > 0)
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

// startStreams returns once both streams are running on a faster transport than TCP.
func startStreams(t *testing.T, from, to lab.Host, open string, env ...string) (client, server *lab.Process) {
	t.Helper()
	env = append(env, "RDMANET_SETUP_TIMEOUT=5s")
	server = to.Start(t, "streamServer", lab.Options{Args: []string{to.Addr().String()}, Env: env})
	client = from.Start(t, "streams", lab.Options{Args: []string{server.Line(t), server.Line(t)}, Env: env})
	require.Equal(t, "ok", ask(t, client, "progress"))
	require.Equal(t, open, ask(t, client, "open"))
	return client, server
}

// requireMoved requires that both streams go on over TCP, and end well there.
func requireMoved(t *testing.T, client, server *lab.Process, why rdmanet.ReasonCode) {
	t.Helper()
	for _, p := range []*lab.Process{client, server} {
		await(t, p, "open", "0 0 2")
		assert.Equal(t, fmt.Sprintf("map[%s:2]", why), ask(t, p, "moves"))
		t.Log("longest stall:", ask(t, p, "stall"))
	}
	assert.Equal(t, fmt.Sprintf("tcp %s true true", why), ask(t, client, "inspect"))
	require.Equal(t, "ok", ask(t, client, "progress"))
	require.Equal(t, "ok", ask(t, client, "finish"))
}

func TestRDMAStreamsSurviveACut(t *testing.T) {
	for name, cut := range map[string][]int{"to the server": {1}, "to the client": {0}, "both ways": {0, 1}} {
		t.Run(name, func(t *testing.T) {
			here, peer := lab.Guests(t)
			client, server := startStreams(t, here, peer, "0 2 0")
			for _, i := range cut {
				[]lab.Host{here, peer}[i].CutRoCE(t)
			}
			requireMoved(t, client, server, rdmanet.ReasonPathFailed)
		})
	}
}

// Whether loss is bad enough for a move is chance. The bytes are not.
func TestRDMAStreamsSurviveLoss(t *testing.T) {
	for _, percent := range []float64{1, 10} {
		t.Run(fmt.Sprint(percent), func(t *testing.T) {
			here, peer := lab.Guests(t)
			client, _ := startStreams(t, here, peer, "0 2 0")
			here.Lossy(t, percent)
			peer.Lossy(t, percent)
			require.Equal(t, "ok", ask(t, client, "progress"))
			require.Equal(t, "ok", ask(t, client, "finish"))
			t.Log("moves:", ask(t, client, "moves"))
		})
	}
}

func TestRDMAStreamsSurviveRemovalAndTheDeviceIsUsedAgain(t *testing.T) {
	for _, side := range []string{"server", "client"} {
		t.Run(side, func(t *testing.T) {
			from, to := lab.Guests(t)
			loser := to
			if side == "client" {
				from, to = to, from
			}
			client, server := startStreams(t, from, to, "0 2 0")
			addBack := loser.RemoveDevice(t)
			requireMoved(t, client, server, rdmanet.ReasonPathFailed)
			require.Equal(t, "tcp ok", ask(t, client, "redial"))

			addBack() // which waits until the device has been let go of
			await(t, client, "redial", "rdma ok")
			await(t, server, "doors", "0")
		})
	}
}

func TestDrainMovesEveryStream(t *testing.T) {
	drain(t, lab.Loopback(), lab.Loopback(), "2 0 0", "shm")
}

func TestRDMADrainMovesEveryStream(t *testing.T) {
	here, peer := lab.RDMAHosts(t)
	drain(t, here, peer, "0 2 0", "rdma")
}

func drain(t *testing.T, from, to lab.Host, open, transport string) {
	for i, side := range []string{"client", "server"} {
		t.Run(side, func(t *testing.T) {
			client, server := startStreams(t, from, to, open, "RDMANET_STALL_TIMEOUT=20s", "RDMANET_TRANSPORTS=tcp,"+transport)
			drained := []*lab.Process{client, server}[i]
			require.Equal(t, "2", ask(t, drained, "drain"))
			requireMoved(t, client, server, rdmanet.ReasonDrained)
			require.Equal(t, "tcp ok", ask(t, client, "redial"))
			ask(t, drained, "resume")
			require.Equal(t, transport+" ok", ask(t, client, "redial"))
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
