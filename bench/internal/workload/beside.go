package workload

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/go-rdma/rdma/bench/internal/load"
	"github.com/go-rdma/rdma/bench/internal/trial"
)

// Beside is a shape whose client also measures how long the rest of its process waits.
func Beside(busy Shape) Shape {
	s := busy
	s.connect = func(dial dialFunc) (client trial.Client, err error) {
		b := &bystanders{woken: make(chan time.Time, 1)}
		if b.socket, err = plainEcho(); err != nil {
			return nil, err
		}
		b.busy, err = busy.connect(func() (net.Conn, error) {
			c, err := dial()
			return wakingConn{c, b}, err
		})
		return b, err
	}
	return s
}

// bystanders is a trial.Client. One goroutine waits in turn for a timer, for an echo on a plain
// socket, and for a channel on which a busy connection's goroutine sends.
type bystanders struct {
	busy   trial.Client
	socket net.Conn
	waits  atomic.Bool // for woken
	woken  chan time.Time
}

// wakingConn wakes the bystander just before a write, as a handler does that passes work on.
type wakingConn struct {
	net.Conn
	b *bystanders
}

func (c wakingConn) Write(p []byte) (int, error) {
	if c.b.waits.Load() && c.b.waits.CompareAndSwap(true, false) {
		c.b.woken <- time.Now()
	}
	return c.Conn.Write(p)
}

// plainEcho returns a TCP connection to an echo server in this process.
func plainEcho() (net.Conn, error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	defer l.Close()
	client, err := net.Dial("tcp", l.Addr().String())
	if err != nil {
		return nil, err
	}
	server, err := l.Accept()
	if err == nil {
		go func() { _ = echo(server, 1) }()
	}
	return client, err
}

func (b *bystanders) Run(d time.Duration) (trial.Timing, error) {
	ctx, stop := context.WithCancel(context.Background())
	var timer, socket, goroutine []time.Duration
	var group errgroup.Group
	group.Go(func() error {
		for message := []byte{1}; len(socket) == 0 || ctx.Err() == nil; {
			timer = append(timer, sleep())
			sent := time.Now()
			if _, err := b.socket.Write(message); err != nil {
				return err
			}
			if _, err := io.ReadFull(b.socket, message); err != nil {
				return err
			}
			socket, timer = append(socket, time.Since(sent)), append(timer, sleep())
			b.waits.Store(true)
			select {
			case sent := <-b.woken:
				goroutine = append(goroutine, time.Since(sent))
			case <-ctx.Done():
			}
		}
		return nil
	})
	timing, err := b.busy.Run(d)
	stop()
	err = errors.Join(err, group.Wait())
	b.waits.Store(false)
	b.woken = make(chan time.Time, 1)
	timing.Bystanders = &trial.Bystanders{Timer: load.WaitOf(timer), Socket: load.WaitOf(socket), Goroutine: load.WaitOf(goroutine)}
	return timing, err
}

// sleep returns how late it has woken. Its length is random, so that what follows cannot keep
// step with the busy goroutines.
func sleep() time.Duration {
	d, began := 100*time.Microsecond+rand.N(400*time.Microsecond), time.Now()
	time.Sleep(d)
	return time.Since(began) - d
}
