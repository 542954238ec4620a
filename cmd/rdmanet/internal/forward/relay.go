package forward

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-rdma/rdma/internal/tasks"
)

// grace is how long the last bytes from a failed connection may stand still on
// their way to the other one, whose reader may itself be stuck in a write.
const grace = 2 * time.Second

var errCut = errors.New("cut short")

// relay copies both ways until both streams have ended, one has failed or ctx
// ends, and closes a and b.
func relay(ctx context.Context, a, b *end) error {
	defer context.AfterFunc(ctx, func() { a.reset(); b.reset() })()

	var (
		once   sync.Once
		cause  error
		failed atomic.Bool
	)
	// A peer that has gone may have left an answer, such as an error message.
	extend := func() {
		if failed.Load() {
			limit := time.Now().Add(grace)
			_, _ = a.conn.SetDeadline(limit), b.conn.SetDeadline(limit)
		}
	}
	run := func(to, from *end) {
		readErr, writeErr := pump(to, from, extend)
		err := cmp.Or(readErr, writeErr)
		if err == nil {
			return
		}
		once.Do(func() {
			cause = fmt.Errorf("%w: %w", errCut, err)
			failed.Store(true)
			extend()
		})
		if readErr != nil {
			_ = to.conn.SetReadDeadline(time.Now()) // nobody is left to take its bytes
		}
	}
	var back tasks.Group
	back.Go(func() { run(a, b) })
	run(b, a)
	back.Wait()
	if cause != nil {
		limit := time.Now().Add(grace)
		a.flush(limit)
		b.flush(limit)
	}
	a.close()
	b.close()
	return cause
}

// pump copies one stream, and passes its end on only if that was a clean one.
// io.Copy would not tell which side had failed.
func pump(to, from *end, progress func()) (readErr, writeErr error) {
	buf := make([]byte, 32<<10)
	for {
		n, err := from.read(buf)
		if n > 0 {
			if err := to.write(buf[:n]); err != nil {
				return nil, err
			}
			progress()
		}
		if err == io.EOF {
			return nil, to.closeWrite()
		}
		if err != nil {
			return err, nil
		}
	}
}
