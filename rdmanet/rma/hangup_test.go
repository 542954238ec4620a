package rma_test

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"net"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/sim"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet/rma"
)

// tailCount messages of the largest small size fit into the peer's room.
const tailCount = 60

func await(t *testing.T, done <-chan struct{}) {
	t.Helper()
	select {
	case <-done:
	case <-patient(t).Done():
		require.FailNow(t, "it hangs")
	}
}

// receiveTail answers each message, which a closed socket would meet with a reset.
func receiveTail(t *testing.T, e *rma.Endpoint, count int) {
	t.Helper()
	for i := range count {
		_, got := receive(t, e, 1, rma.ExactTag, rma.MaxActiveMessage)
		require.True(t, bytes.Equal(payload(i, rma.MaxActiveMessage), got), "message %d", i)
		_ = e.Send(2, nil, nil)
	}
}

func closeDelivers(t *testing.T, a, b *rma.Endpoint) {
	ctx := patient(t)
	go func() {
		for i := range tailCount {
			assert.NoError(t, a.Send(1, payload(i, rma.MaxActiveMessage), nil))
		}
		assert.NoError(t, a.Flush(ctx))
		assert.NoError(t, a.Close())
	}()
	var chat rma.Request
	for b.Send(3, nil, &chat) == nil && chat.Wait(ctx) == nil {
		runtime.Gosched()
	}
	receiveTail(t, b, tailCount)
	await(t, a.Done())
}

// closeTogether hangs if either side waits for its patience to run out.
func closeTogether(t *testing.T, a, b *rma.Endpoint) {
	expose(t, a, allocate(t, 8), rma.Write)
	expose(t, b, allocate(t, 8), rma.Write)
	for _, e := range []*rma.Endpoint{a, b} {
		go func() { assert.NoError(t, e.Close()) }()
	}
	await(t, a.Done())
	await(t, b.Done())
}

func testCloseDeliversWhatWasSent(t *testing.T, n testnet.Network) {
	rma.EndlessPatience(t)
	for range scaled(10) {
		a, b := pair(t, n, nil)
		closeDelivers(t, a, b)
	}
}

func testBothSidesCloseAtOnce(t *testing.T, n testnet.Network) {
	rma.EndlessPatience(t)
	for range scaled(20) {
		a, b := pair(t, n, nil)
		closeTogether(t, a, b)
	}
}

func testCloseFromHandlerAndCallback(t *testing.T, n testnet.Network) {
	rma.EndlessPatience(t)
	closed := make(chan struct{}, 1)
	closeIt := func(e *rma.Endpoint, _ []byte) {
		assert.NoError(t, e.Close())
		closed <- struct{}{}
	}
	for _, byHandler := range []bool{true, false} {
		a, b := pair(t, n, &rma.Config{Handlers: map[rma.HandlerID]rma.Handler{1: closeIt}})
		expose(t, a, allocate(t, 8), rma.Write)
		var polled rma.Request
		require.NoError(t, b.Receive(9, rma.ExactTag, nil, &polled))
		if byHandler {
			require.NoError(t, b.SendActive(1, nil, nil))
		} else {
			require.NoError(t, a.Send(1, nil, &rma.Request{OnDone: func(*rma.Request) { closeIt(a, nil) }}))
		}
		for ctx := patient(t); !polled.Done(); runtime.Gosched() { // which keeps b's agent away
			require.NoError(t, ctx.Err())
		}
		await(t, closed)
		assert.ErrorIs(t, polled.Err(), rma.ErrPeerLost)
	}
}

func testCloseRevokes(t *testing.T, n testnet.Network) {
	rma.EndlessPatience(t)
	for range scaled(20) {
		ctx, region := patient(t), allocate(t, 8)
		user, owner := pair(t, n, nil)
		word := rma.AtomicAt[uint64](user, expose(t, owner, region, rma.Modify).At(0))
		count, err := rma.View[atomic.Uint64](region, 0, 1)
		require.NoError(t, err)
		var adder tasks.Group
		adder.Go(func() {
			var err error
			for err == nil {
				_, err = word.Add(ctx, 1)
			}
		})
		for count[0].Load() == 0 {
			require.NoError(t, ctx.Err())
			runtime.Gosched()
		}
		require.NoError(t, owner.Close())
		atClose := count[0].Load()
		adder.Wait()
		require.Equal(t, atClose, count[0].Load())
	}
}

func testFlushReportsTheEnd(t *testing.T, n testnet.Network) {
	a, b := pair(t, n, nil)
	require.NoError(t, a.Close())
	await(t, b.Done())
	assert.ErrorIs(t, a.Flush(patient(t)), rma.ErrClosed)
	assert.ErrorIs(t, b.Flush(patient(t)), rma.ErrPeerLost)
}

func overTLS(t *testing.T, client, server net.Conn) (net.Conn, net.Conn) {
	key := ed25519.NewKeyFromSeed(payload(1, ed25519.SeedSize))
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, key.Public(), key)
	require.NoError(t, err)
	config := &tls.Config{
		Certificates:       []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}},
		InsecureSkipVerify: true, SessionTicketsDisabled: true,
	}
	return tls.Client(client, config), tls.Server(server, config)
}

// opaque hides what kind of connection it is.
type opaque struct{ net.Conn }

func TestCloseOnOtherConnections(t *testing.T) {
	tcp := func(t *testing.T) (net.Conn, net.Conn) { return testnet.TCP().Pair(t) }
	for name, connect := range map[string]func(*testing.T) (a, b *rma.Endpoint){
		"pipe": func(t *testing.T) (a, b *rma.Endpoint) {
			client, server := net.Pipe()
			return endpoints(t, client, server, nil)
		},
		"wrapper": func(t *testing.T) (a, b *rma.Endpoint) {
			client, server := tcp(t)
			return endpoints(t, opaque{client}, opaque{server}, nil)
		},
		"tls": func(t *testing.T) (a, b *rma.Endpoint) {
			client, server := tcp(t)
			client, server = overTLS(t, client, server)
			return endpoints(t, client, server, nil)
		},
		"tls on a pipe": func(t *testing.T) (a, b *rma.Endpoint) {
			client, server := net.Pipe()
			client, server = overTLS(t, client, server)
			return endpoints(t, client, server, nil)
		},
		"moved": func(t *testing.T) (a, b *rma.Endpoint) {
			near, n := breakable(t, 1)
			client, server := n.Pair(t)
			a, b = endpoints(t, client, server, nil)
			near.Break(sim.CompletionError)
			awaitMove(t, a, b)
			return a, b
		},
	} {
		t.Run(name, func(t *testing.T) {
			leak.Check(t)
			rma.EndlessPatience(t)
			for range 5 {
				a, b := connect(t)
				closeDelivers(t, a, b)
				a, b = connect(t)
				closeTogether(t, a, b)
			}
		})
	}
}

func TestCloseDeliversToAStoppedPeer(t *testing.T) {
	wrapped := testnet.TCP()
	wrapped.Name = "wrapper"
	for _, n := range []testnet.Network{testnet.TCP(), wrapped, testnet.SharedMemory(t)} {
		t.Run(n.Name, func(t *testing.T) {
			leak.Check(t)
			var client, server net.Conn
			if client, server = n.Pair(t); n.Name == wrapped.Name {
				client = opaque{client}
			}
			a, b := endpoints(t, client, server, nil)
			expose(t, a, allocate(t, 8), rma.Write)
			resume := rma.Pause(t, b)
			sends, done := make([]rma.Request, tailCount), 0
			for i := range sends {
				require.NoError(t, a.Send(1, payload(i, rma.MaxActiveMessage), &sends[i]))
				if i < 10 || !direct(n) && i < 30 { // as many as fit on the way
					require.NoError(t, sends[i].Wait(patient(t)))
				}
			}
			require.NoError(t, a.Close())
			for done < len(sends) && sends[done].Err() == nil {
				done++
			}
			resume()
			_ = b.Send(2, nil, nil)
			receiveTail(t, b, done)
			await(t, b.Done())
		})
	}
}

func TestFetchOfAFailedSendFails(t *testing.T) {
	leak.Check(t)
	a, b := pair(t, testnet.SharedMemory(t), nil)
	region := allocate(t, 100_000)
	expose(t, a, region, rma.Read)
	var sent, received rma.Request
	require.NoError(t, b.Receive(1, rma.ExactTag, make([]byte, 100_000), &received))
	resume := rma.Pause(t, b)
	require.NoError(t, a.Send(1, region.Bytes(), &sent))
	require.NoError(t, a.Close())
	require.ErrorIs(t, sent.Err(), rma.ErrClosed)
	copy(region.Bytes(), payload(1, 100_000))
	resume()
	assert.ErrorIs(t, received.Wait(patient(t)), rma.ErrPeerLost)
}
