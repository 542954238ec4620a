package pgas

import (
	"context"
	"errors"
	"time"
)

// beats is how many make up a time limit. Ranks count beats, and not the time, so
// however long a process is stopped, that costs those that it waits for one beat.
const beats = 8

func (s *settings) beat() time.Duration { return s.Timeout / beats }

// hold is the longest that a listener lets a caller wait for an answer.
func (s *settings) hold() time.Duration { return 2 * s.beat() }

var errSilent = errors.New("it does not answer")

// withPatience returns a context that ends with errSilent once this process has run for d.
func withPatience(parent context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(parent)
	go func() {
		for range beats {
			if sleep(ctx, d/beats) != nil {
				return
			}
		}
		cancel(errSilent)
	}()
	return ctx, func() { cancel(nil) }
}

func ranOut(ctx context.Context) bool { return errors.Is(context.Cause(ctx), errSilent) }

func sleep(ctx context.Context, d time.Duration) error {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// backOff is the pause between attempts.
type backOff time.Duration

func (b *backOff) sleep(ctx context.Context, s *settings) error {
	*b = backOff(min(max(2*time.Duration(*b), time.Millisecond), 100*time.Millisecond, s.beat()))
	return sleep(ctx, time.Duration(*b))
}
