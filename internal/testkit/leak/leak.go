// Package leak fails a test that leaves goroutines, descriptors or memory
// mappings behind.
package leak

import (
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/go-rdma/rdma/internal/testkit/lab/site"
)

// Check notes what the process holds now. At cleanup it waits briefly for all
// that was added since to go, and fails the test with what is left. Call it
// first, so that its cleanup runs last, and not in parallel tests.
//
// It sees goroutines everywhere. On Linux it also sees descriptors, memory
// registered with a device, and mappings of a memfd, of an RDMA device, or of
// shared anonymous memory. It can tell a private anonymous mapping from the Go
// and C heaps only if it is marked MADV_DONTFORK.
func Check(t testing.TB) {
	t.Helper()
	patience := 5 * time.Second
	if site.Current() != 0 {
		patience *= 4
	}
	before, err := note()
	require.NoError(t, err)
	t.Cleanup(func() {
		if err := before.await(patience); err != nil {
			t.Errorf("the test leaked:\n%v", err)
		}
	})
}

// inventory counts descriptors and mappings by their description.
type inventory map[string]int

type baseline struct {
	goroutines goleak.Option
	held       inventory
}

func note() (baseline, error) {
	held, err := takeInventory()
	return baseline{goroutines: goleak.IgnoreCurrent(), held: held}, err
}

// await returns what the process still holds beyond b after some patience.
func (b baseline) await(patience time.Duration) error {
	deadline := time.Now().Add(patience)
	for {
		err := errors.Join(goleak.Find(b.goroutines), b.surplus())
		if err == nil || time.Now().After(deadline) {
			return err
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func (b baseline) surplus() error {
	now, err := takeInventory()
	if err != nil {
		return err
	}
	var lines []string
	onlyPipes := true
	for _, what := range slices.Sorted(maps.Keys(now)) {
		if extra := now[what] - b.held[what]; extra > 0 {
			lines = append(lines, fmt.Sprintf("%s: %d more than before", what, extra))
			onlyPipes = onlyPipes && strings.HasPrefix(what, "descriptor of pipe:")
		}
	}
	if lines == nil {
		return nil
	}
	if onlyPipes {
		// The standard library pools the pipes it splices through until they
		// are collected. Collecting at other times would hide unclosed files.
		runtime.GC()
	}
	return errors.New(strings.Join(lines, "\n"))
}
