package rma_test

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"

	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
	"github.com/go-rdma/rdma/rdmanet/rma"
)

// The parts of a region that accessors share. The first three lie in one page, with
// the start of the fourth.
const (
	counterAt  = 0 // a word to which the owner and the healthy peer add
	cellAt     = 8 // the healthy peer puts here, and reads it back
	cellSize   = 504
	takenAt    = cellAt + cellSize // the victims' part, to the end
	takenSize  = 600 << 10
	sharedSize = takenAt + takenSize
)

// secretBit is set in each byte that the owner writes after taking memory back, and
// in no other of the victims' part.
const secretBit = 0x80

// accessRole takes a transport. For each line with an address, a part and a seed, it
// dials, prints its transport and whether it has direct access, and works until that
// fails. Then it prints a report.
func accessRole(args []string) error {
	var transport rdmanet.Transport
	if err := transport.UnmarshalText([]byte(args[0])); err != nil {
		return err
	}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		var address, part string
		var seed uint64
		if _, err := fmt.Sscan(lines.Text(), &address, &part, &seed); err != nil {
			return err
		}
		if err := accessOnce(transport, address, part, seed); err != nil {
			return err
		}
	}
	return nil
}

func accessOnce(transport rdmanet.Transport, address, part string, seed uint64) error {
	ctx, cancel := context.WithTimeout(context.Background(), testnet.Patience)
	defer cancel()
	e, err := rma.Dial(ctx, address, &rma.Config{Connection: testnet.Config(transport)})
	if err != nil {
		return err
	}
	defer e.Close()
	key, err := receiveKey(ctx, e)
	if err != nil {
		return err
	}
	a := accessor{ctx: ctx, endpoint: e, key: key, random: rand.New(rand.NewPCG(seed, 1))}
	step := a.healthyStep
	if part == "victim" {
		if a.local, err = rma.Allocate(2 * takenSize); err != nil {
			return err
		}
		defer a.local.Close()
		for i, b := range payload(int(seed), takenSize) {
			a.local.Bytes()[i] = b &^ secretBit
		}
		step = a.victimStep
	}
	err = step()
	fmt.Println(e.Info().Transport, e.Direct(key))
	for err == nil {
		err = step()
	}
	if !errors.Is(err, rma.ErrRevoked) && !errors.Is(err, rma.ErrPeerLost) && !errors.Is(err, rma.ErrUncertain) {
		return err
	}
	_ = e.Close() // so that no get is still on its way
	if a.local != nil && slices.ContainsFunc(a.local.Bytes(), func(b byte) bool { return b&secretBit != 0 }) {
		a.sawSecret = true
	}
	fmt.Println(a.adds, a.sawSecret, errors.Is(err, rma.ErrUncertain))
	return nil
}

type accessor struct {
	ctx      context.Context
	endpoint *rma.Endpoint
	key      rma.Key
	random   *rand.Rand
	local    *rma.Region // the source of puts, then the target of gets

	adds      uint64
	sawSecret bool
}

func (a *accessor) healthyStep() error {
	if _, err := rma.AtomicAt[uint64](a.endpoint, a.key.At(counterAt)).Add(a.ctx, 1); err != nil {
		return err
	}
	a.adds++
	want, got := payload(int(a.adds), cellSize), make([]byte, cellSize)
	err := outcome(a.ctx, func(r *rma.Request) error { return a.endpoint.Put(a.key.At(cellAt), want, r) })
	if err == nil {
		err = outcome(a.ctx, func(r *rma.Request) error { return a.endpoint.Get(got, a.key.At(cellAt), r) })
	}
	if err == nil && !bytes.Equal(want, got) {
		return fmt.Errorf("put %d was lost", a.adds)
	}
	return err
}

// victimStep makes a burst of puts or gets of any size, or some atomics.
func (a *accessor) victimStep() error {
	kind := a.random.IntN(3)
	for range 1 + a.random.IntN(4) {
		n := 1 + a.random.IntN(takenSize>>a.random.IntN(12))
		offset := a.random.IntN(2) * a.random.IntN(takenSize-n+1)
		at := a.key.At(int64(takenAt + offset))
		var err error
		switch kind {
		case 0:
			err = a.endpoint.Put(at, a.local.Bytes()[offset:][:n], nil)
		case 1:
			err = a.endpoint.Get(a.local.Bytes()[takenSize+offset:][:n], at, nil)
		default:
			err = a.swap()
		}
		if err != nil {
			return err
		}
	}
	return a.endpoint.Flush(a.ctx)
}

func (a *accessor) swap() error {
	secretBits := binary.NativeEndian.Uint64(bytes.Repeat([]byte{secretBit}, 8))
	old, err := rma.AtomicAt[uint64](a.endpoint, a.key.At(takenAt)).Swap(a.ctx, a.random.Uint64()&^secretBits)
	a.sawSecret = a.sawSecret || old&secretBits != 0
	return err
}
