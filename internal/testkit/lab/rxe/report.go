//go:build linux

package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/go-rdma/rdma/internal/testkit/lab/site"
)

var (
	switchLine = regexp.MustCompile(`^=== (?:RUN|CONT|NAME|PAUSE) +(\S*)`)
	resultLine = regexp.MustCompile(`--- (PASS|FAIL|SKIP): (\S+) \(`)
)

// tally counts top-level tests.
type tally struct{ passed, failed, skipped int }

func (t *tally) add(u tally) {
	t.passed += u.passed
	t.failed += u.failed
	t.skipped += u.skipped
}

// report follows the verbose output of a test binary, prints it, and judges
// it more strictly than the binary does.
type report struct {
	tally
	out       io.Writer
	verbose   bool
	twoGuests bool // leaves no excuse for a skip

	current  string            // test that the lines now belong to
	held     map[string]string // unprinted output, by top-level test
	excused  map[string]bool   // tests that said they need two guests
	finished map[string]bool
	problems []error
}

func newReport(out io.Writer, verbose, twoGuests bool) *report {
	return &report{
		out: out, verbose: verbose, twoGuests: twoGuests,
		held: map[string]string{}, excused: map[string]bool{}, finished: map[string]bool{},
	}
}

// line takes one line, with its newline. Unless verbose, a test's output is
// held until its result shows whether anyone needs it.
func (r *report) line(line string) {
	if r.verbose {
		fmt.Fprint(r.out, line)
	}
	if m := resultLine.FindStringSubmatch(line); m != nil {
		r.result(m[1], m[2], line)
		return
	}
	switch m := switchLine.FindStringSubmatch(line); {
	case m != nil:
		r.current = m[1]
	case strings.HasSuffix(line, ": "+site.NeedsTwoGuests+"\n"):
		r.excused[r.current] = !r.twoGuests
	case strings.HasPrefix(line, "testing: warning: no tests to run"):
		r.problems = append(r.problems, errors.New("the pattern matches no subtest"))
	}
	r.held[r.currentTop()] += line
}

func (r *report) result(result, test, line string) {
	r.current = ""
	top, _, isSubtest := strings.Cut(test, "/")
	badSkip := result == "SKIP" && !r.excused[test]
	if badSkip {
		r.problems = append(r.problems, fmt.Errorf("%s was skipped, which counts as a failure here", test))
	}
	if result == "FAIL" || badSkip {
		r.release(top)
	}
	if !r.verbose && (!isSubtest || result != "PASS") {
		fmt.Fprint(r.out, line)
	}
	if isSubtest {
		return
	}
	r.finished[test] = true
	switch {
	case result == "FAIL" || badSkip:
		r.failed++
	case result == "SKIP":
		r.skipped++
	default:
		r.passed++
	}
}

func (r *report) release(top string) {
	if !r.verbose {
		fmt.Fprint(r.out, r.held[top])
	}
	delete(r.held, top)
}

// finish gives the verdict, from the tests that should have run and the way
// the binary ended.
func (r *report) finish(tests []string, exit error) error {
	missing := slices.DeleteFunc(slices.Clone(tests), func(test string) bool { return r.finished[test] })
	if len(missing) > 0 {
		r.problems = append(r.problems, errors.New("no result from "+strings.Join(missing, ", ")))
	}
	err := errors.Join(append(r.problems, exit)...)
	if err != nil {
		// A crash leaves its message with a test that has no result, or with none.
		for _, top := range slices.Backward(slices.Sorted(maps.Keys(r.held))) {
			if !r.finished[top] || top == r.currentTop() {
				r.release(top)
			}
		}
	}
	return err
}

func (r *report) currentTop() string {
	top, _, _ := strings.Cut(r.current, "/")
	return top
}

// lineWriter hands on what is written to it a line at a time.
type lineWriter struct {
	line func(string)
	rest []byte
}

func (w *lineWriter) Write(p []byte) (int, error) {
	w.rest = append(w.rest, p...)
	for {
		line, rest, ok := bytes.Cut(w.rest, []byte("\n"))
		if !ok {
			return len(p), nil
		}
		w.line(string(line) + "\n")
		w.rest = rest
	}
}

// flush hands on a last line that has no newline.
func (w *lineWriter) flush() {
	if len(w.rest) > 0 {
		w.line(string(w.rest) + "\n")
		w.rest = nil
	}
}
