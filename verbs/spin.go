package verbs

import (
	"context"
	"runtime"
)

// tightPolls is how many empty polls in a row keep the processor. A card answers
// a small request in about that time. With one processor, nothing that would
// produce the answer can run meanwhile.
var tightPolls = uint(32 * min(runtime.NumCPU()-1, 1))

// Spin is [CompletionQueue.Poll], repeated until there is a completion, the
// context ends or the queue is closed. It keeps a processor busy, but lets other
// goroutines and threads go first. Prefer it to a bare loop, which starves them,
// and Soft-RoCE too. It does not allocate.
func (cq *CompletionQueue) Spin(ctx context.Context, batch []Completion) (int, error) {
	if len(batch) == 0 {
		return 0, cq.context.poll.invalid("a batch needs room for at least 1 completion")
	}
	for empty := uint(0); ; empty++ {
		if n, err := cq.Poll(batch); n > 0 || err != nil {
			return n, err
		}
		if empty < tightPolls {
			continue
		}
		if err := ctx.Err(); err != nil {
			return 0, err
		}
		runtime.Gosched()
		yieldThread()
	}
}
