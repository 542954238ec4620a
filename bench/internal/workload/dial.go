package workload

import (
	"fmt"
	"io"
	"net"
	"time"

	"github.com/go-rdma/rdma/bench/internal/load"
	"github.com/go-rdma/rdma/bench/internal/payload"
	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/internal/settings"
)

// DialEcho dials, has one message echoed, and closes.
func DialEcho(size settings.Size) Shape {
	return Shape{
		Size: size, Messages: 2,
		serve: each(func(c net.Conn) error { return echoOnce(c, make([]byte, size)) }),
		connect: func(dial dialFunc) (trial.Client, error) {
			return load.New(1, func() (load.Caller, error) { return &redialer{dial, newPinger(nil, size)}, nil })
		},
	}
}

type redialer struct {
	dial   dialFunc
	pinger *pinger
}

func (r *redialer) Call() (err error) {
	if r.pinger.conn, err = r.dial(); err != nil {
		return err
	}
	if err := r.pinger.Call(); err != nil {
		return err
	}
	return closeSecond(r.pinger.conn, r.pinger.answer)
}

// DialOnly dials and closes, and times the dial alone.
func DialOnly() Shape {
	return Shape{
		serve: each(func(net.Conn) error { return nil }),
		connect: func(dial dialFunc) (trial.Client, error) {
			buf := make([]byte, 1)
			return load.Stopwatch(func() (time.Duration, error) {
				start := time.Now()
				c, err := dial()
				took := time.Since(start)
				if err != nil {
					return 0, err
				}
				return took, closeSecond(c, buf)
			}), nil
		},
	}
}

// closeSecond closes c after the server has. A client that closed first would
// put all of the host's ports into TIME_WAIT within seconds, and later trials
// would measure the search for a free one.
func closeSecond(c net.Conn, buf []byte) error {
	switch n, err := c.Read(buf); {
	case n > 0:
		return fmt.Errorf("%w: %d bytes too many", payload.ErrCorrupt, n)
	case err != io.EOF:
		return err
	}
	return c.Close()
}
