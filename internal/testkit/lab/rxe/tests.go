//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/go-rdma/rdma/internal/testkit/lab/agent"
	"github.com/go-rdma/rdma/internal/testkit/lab/site"
)

// dumpLimit is how long a stuck test binary gets to print its stacks.
const dumpLimit = 10 * time.Second

// target is where test binaries run: the first guest, or this machine.
type target struct {
	start     func(c agent.Command, stdout, stderr io.Writer) (*agent.Process, error)
	files     string // where it finds the binaries
	twoGuests bool
}

func runTests(ctx context.Context, o options, files string) error {
	suites, err := findSuites(ctx, o)
	if err != nil {
		return err
	}
	for _, s := range suites {
		if err := s.build(ctx, o, files); err != nil {
			fmt.Fprintf(o.stdout, "FAIL\t%s [build failed]\n", s.importPath)
			return err
		}
	}

	addr, err := site.DeviceAddr()
	if err == nil && !o.guests {
		progress("using this machine's RDMA device at %s", addr)
		local := func(c agent.Command, stdout, stderr io.Writer) (*agent.Process, error) {
			return agent.Start(agent.Local(), c, stdout, stderr)
		}
		return target{start: local, files: files}.runAll(ctx, o, suites)
	}
	if err != nil && os.Getenv(site.EnvAddr) != "" {
		return err
	}

	l, err := bootLab(ctx, o, files)
	if err != nil {
		return err
	}
	err = target{start: l.guests[0].start, files: site.Files, twoGuests: o.hosts == 2}.runAll(ctx, o, suites)
	l.stop(err != nil)
	return err
}

func (t target) runAll(ctx context.Context, o options, suites []*suite) error {
	ctx, cancel := o.limit(ctx)
	defer cancel()
	var failed []string
	var total tally
	for _, s := range suites {
		began := time.Now()
		r := newReport(o.stdout, o.verbose, t.twoGuests)
		err := r.finish(s.tests, t.run(ctx, o, s, r))
		total.add(r.tally)
		verdict := "ok  "
		if err != nil {
			fmt.Fprintln(o.stdout, err)
			verdict = "FAIL"
			failed = append(failed, s.importPath)
		}
		fmt.Fprintf(o.stdout, "%s\t%s\t%.3fs\n", verdict, s.importPath, time.Since(began).Seconds())
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	fmt.Fprintf(o.stdout, "rdma: %d passed, %d failed, %d skipped\n", total.passed, total.failed, total.skipped)
	switch {
	case len(failed) > 0:
		return errors.New("failed: " + strings.Join(failed, " "))
	case total.passed == 0:
		return errors.New("no test ran")
	}
	return nil
}

// run runs one test binary.
func (t target) run(ctx context.Context, o options, s *suite, r *report) error {
	lines := &lineWriter{line: r.line}
	defer lines.flush()
	p, err := t.start(agent.Command{
		// Through the shell, both outputs share a pipe and so keep their order.
		Argv: []string{
			"sh", "-c", `exec "$@" 2>&1 </dev/null`, "sh", filepath.Join(t.files, s.binary),
			"-test.v", "-test.paniconexit0", "-test.run", s.filter, "-test.count", strconv.Itoa(o.count),
		},
		Env: append(inheritedEnv(), site.EnvRequired+"=1"),
		Dir: s.dir,
	}, lines, lines)
	if err != nil {
		return err
	}
	select {
	case <-p.Done():
		return p.Wait()
	case <-ctx.Done():
	}
	go p.Signal(syscall.SIGQUIT)
	select {
	case <-p.Done():
	case <-time.After(dumpLimit):
		p.Abandon()
	}
	return context.Cause(ctx)
}

// inheritedEnv returns the variables that steer the library and Go's runtime,
// which guests would otherwise not see.
func inheritedEnv() []string {
	return slices.DeleteFunc(os.Environ(), func(setting string) bool {
		name, _, _ := strings.Cut(setting, "=")
		return !strings.HasPrefix(name, "RDMANET_") &&
			!slices.Contains([]string{"CI", "GODEBUG", "GOMAXPROCS", "GORACE", "GOTRACEBACK"}, name)
	})
}
