package object_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
	"github.com/go-rdma/rdma/rdmanet/object"
	"github.com/go-rdma/rdma/rdmanet/rma"
)

func onEachTransport(t *testing.T, test func(*testing.T, testnet.Network)) {
	for name, network := range map[string]func(testing.TB) testnet.Network{
		"tcp": func(testing.TB) testnet.Network { return testnet.TCP() },
		"shm": testnet.SharedMemory,
		"sim": func(t testing.TB) testnet.Network { return testnet.Sim(t, 1) },
	} {
		t.Run(name, func(t *testing.T) {
			leak.Check(t)
			test(t, network(t))
		})
	}
}

// mirror sends back graphs up to a nil one, and then arenas.
func mirror(c net.Conn) error {
	for r, s := object.NewReceiver[*node](c), object.NewSender[*node](c); ; {
		v, err := r.Receive()
		if err == nil {
			err = s.Send(v)
		}
		if err != nil {
			return err
		}
		if v == nil {
			break
		}
	}
	a := newAtlas(4 << 20).arena
	for r, s := object.NewArenaReceiver[town](c), object.NewArenaSender[town](c); ; {
		root, err := r.Receive(a)
		if err == nil {
			err = s.Send(a, root)
		}
		if err != nil {
			return err
		}
	}
}

// reflectIn calls midway while a large graph is on its way.
func reflectIn(t *testing.T, c rdmanet.Conn, midway func()) {
	s, r := object.NewSender[*node](c), object.NewReceiver[*node](c)
	for seed, n := range []int{1, 40, 2000, 3, 3000, 0} {
		var want *node
		if n > 0 {
			want = newGraph(uint64(seed), scaled(n))
			want.blob = testnet.Payload{Seed: uint64(n), Size: n << 10}.Bytes()
		}
		var sending tasks.Group
		sending.Go(func() { assert.NoError(t, s.Send(want)) })
		if n == 3000 {
			midway()
		}
		got, err := r.Receive()
		sending.Wait()
		require.NoError(t, err)
		require.Empty(t, difference(want, got))
	}
	as, ar := object.NewArenaSender[town](c), object.NewArenaReceiver[town](c)
	from, into := newAtlas(4<<20), newAtlas(4<<20)
	for _, n := range []int{scaled(20_000), 1} {
		from.arena.Reset()
		root, want := from.build(t, uint64(n), n)
		require.NoError(t, as.Send(from.arena, root))
		require.Equal(t, want, must(into.survey(must(ar.Receive(into.arena)))))
	}
	require.NoError(t, c.CloseWrite())
}

func reflectHere(t *testing.T, n testnet.Network, midway func()) rdmanet.Conn {
	client, server := n.Pair(t)
	done := make(chan error, 1)
	go func() { done <- mirror(server) }()
	reflectIn(t, client, midway)
	assert.Equal(t, io.EOF, <-done)
	return client
}

func TestOnEachTransport(t *testing.T) {
	onEachTransport(t, func(t *testing.T, n testnet.Network) { n.RequireTransport(t, reflectHere(t, n, func() {})) })
}

// The overlap comes last, so much of the value is in the ring when it starts again.
func TestALateOverlapOnEachTransport(t *testing.T) {
	type late struct {
		Rows []string
		Knot *knot
	}
	onEachTransport(t, func(t *testing.T, n testnet.Network) {
		client, server := n.Pair(t)
		s, r := object.NewSender[*late](client), object.NewReceiver[*late](server)
		for seed := range uint64(6) {
			sent := &late{slices.Repeat([]string{string(testnet.Payload{Seed: seed, Size: 1000}.Bytes())}, 1<<(2*seed)), newKnot(seed, 20, 1)}
			var sending tasks.Group
			sending.Go(func() { assert.NoError(t, s.Send(sent)) })
			got := must(r.Receive())
			sending.Wait()
			assert.Empty(t, new(aliasing).compare(sent, got))
		}
		n.RequireTransport(t, client)
	})
}

func TestValuesFollowAStreamToTCP(t *testing.T) {
	leak.Check(t)
	defer rdmanet.Resume(rdmanet.SharedMemory)
	c := reflectHere(t, testnet.SharedMemory(t), func() { rdmanet.Drain(rdmanet.SharedMemory) })
	assert.True(t, rdmanet.Inspect(c).Moved)
}

func TestDeadlinesAndClose(t *testing.T) {
	onEachTransport(t, func(t *testing.T, n testnet.Network) {
		client, server := n.Pair(t)
		s, r := object.NewSender[[]string](client), object.NewReceiver[[]string](server)
		for range 2 {
			require.NoError(t, server.SetReadDeadline(time.Now().Add(time.Millisecond)))
			_, err := r.Receive()
			require.ErrorIs(t, err, os.ErrDeadlineExceeded)
			require.NoError(t, server.SetReadDeadline(time.Time{}))
			require.NoError(t, s.Send([]string{"a"}))
			assert.Equal(t, []string{"a"}, must(r.Receive()))
		}

		require.NoError(t, client.SetWriteDeadline(time.Now().Add(50*time.Millisecond)))
		huge := slices.Repeat([]string{string(testnet.Payload{Size: 1000}.Bytes())}, 64_000)
		require.ErrorIs(t, s.Send(huge), os.ErrDeadlineExceeded)
		require.NoError(t, client.SetWriteDeadline(time.Time{}))
		assert.ErrorIs(t, s.Send(nil), os.ErrDeadlineExceeded, "half a value has been sent")
		require.NoError(t, client.CloseWrite())
		_, err := r.Receive()
		assert.ErrorIs(t, err, io.ErrUnexpectedEOF)
	})
}

func TestAReceiverLeavesWhatFollowsItsValue(t *testing.T) {
	onEachTransport(t, func(t *testing.T, n testnet.Network) {
		client, server := n.Pair(t)
		for seed := range uint64(3) {
			require.NoError(t, object.NewSender[*node](client).Send(newGraph(seed, 3)))
		}
		must(client.Write([]byte("end")))
		require.NoError(t, client.CloseWrite())
		for seed := range uint64(3) {
			assert.Empty(t, difference(newGraph(seed, 3), must(object.NewReceiver[*node](server).Receive())))
		}
		assert.Equal(t, "end", string(must(io.ReadAll(server))))
	})
}

// Small values of every length put a chunk's length across the end of the ring.
func TestEveryPlaceInATinyRing(t *testing.T) {
	leak.Check(t)
	config := testnet.Config(rdmanet.SharedMemory)
	config.RingSize = 4 << 10
	client, server := testnet.New(testnet.SharedMemory(t).Host, config).Pair(t)
	s, r := object.NewSender[[]byte](client), object.NewReceiver[[]byte](server)
	value := func(i int) []byte { return testnet.Payload{Seed: uint64(i), Size: i % 101}.Bytes() }
	var sending tasks.Group
	defer sending.Wait()
	sending.Go(func() {
		for i := range 10_000 {
			assert.NoError(t, s.Send(value(i)))
		}
	})
	for i := range 10_000 {
		assert.Equal(t, value(i), must(r.Receive()))
	}
}

func TestConcurrentSendsStayWhole(t *testing.T) {
	onEachTransport(t, func(t *testing.T, n testnet.Network) {
		client, server := n.Pair(t)
		s, r := object.NewSender[*node](client), object.NewReceiver[*node](server)
		shared := newGraph(5, 150)
		var all tasks.Group
		for range 8 {
			all.Go(func() { assert.NoError(t, s.Send(shared)) })
			all.Go(func() { assert.Empty(t, difference(shared, must(r.Receive()))) })
		}
		all.Wait()
	})
}

func readFromRegion(t *testing.T, n testnet.Network) {
	client, server := n.Pair(t)
	var owner *rma.Endpoint
	var greeting tasks.Group
	greeting.Go(func() { owner = must(rma.NewEndpoint(t.Context(), server, nil)) })
	reader := must(rma.NewEndpoint(t.Context(), client, nil))
	greeting.Wait()
	region := must(rma.Allocate(64 << 10))
	defer func() { _, _, _ = region.Close(), reader.Close(), owner.Close() }()

	a := atlasOf(must(object.ArenaIn(region.Bytes())))
	root, want := a.build(t, 1, 200)
	must(object.Seal(a.arena, root))
	key := must(owner.Expose(t.Context(), region, rma.Read))

	block := make([]byte, key.Size())
	require.NoError(t, reader.Get(block, key.At(0), nil))
	require.NoError(t, reader.Flush(t.Context()))
	opened, root, err := object.Open[town](block)
	require.NoError(t, err)
	assert.Equal(t, want, must(atlasOf(opened).survey(root)))
	assert.Equal(t, n.Transport != rdmanet.TCP, reader.Direct(key))
}

func TestArenaInARegion(t *testing.T) { onEachTransport(t, readFromRegion) }

func TestRDMAArenaInARegion(t *testing.T) {
	leak.Check(t)
	readFromRegion(t, testnet.RDMA(t))
}

func mirrorRole(args []string) error {
	lc := rdmanet.ListenConfig{Config: rdmanet.Config{SetupTimeout: testnet.Patience}}
	l, err := lc.Listen(context.Background(), "tcp", args[0]+":0")
	if err != nil {
		return err
	}
	fmt.Println(l.Addr())
	c, err := l.Accept()
	if err != nil {
		return err
	}
	if err = mirror(c); err != io.EOF {
		return err
	}
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

func reflectOff(t *testing.T, peer lab.Host, n testnet.Network) {
	leak.Check(t)
	server := peer.Start(t, "mirror", lab.Options{Args: []string{peer.Addr().String()}})
	dialed, err := n.Dial(t.Context(), "tcp", server.Line(t))
	c := n.Adopt(t, dialed, err)
	reflectIn(t, c, func() {})
	n.RequireTransport(t, c)
	server.CloseInput()
	require.NoError(t, server.Wait(t))
}

func TestBetweenProcesses(t *testing.T) { reflectOff(t, lab.Loopback(), testnet.SharedMemory(t)) }

func TestRDMABetweenHosts(t *testing.T) {
	_, peer := lab.RDMAHosts(t)
	reflectOff(t, peer, testnet.RDMA(t))
}
