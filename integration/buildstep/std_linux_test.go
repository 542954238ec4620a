//go:build amd64 || arm64

package buildstep

import (
	"encoding/json"
	"path"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var stdPackages = []string{"net", "net/http", "net/http/httputil", "net/rpc", "crypto/tls"}

// inspecting are the tests that look at the kernel's socket themselves, and may fail.
var inspecting = map[string]string{
	"TestSendfile":                        oneSendfile,
	"TestSendfileWithExactLimit":          oneSendfile,
	"TestSendfileWithLimitLargerThanFile": oneSendfile,
	"TestSendfileParts":                   oneSendfile,
	"TestSendfileSeeked":                  oneSendfile,
	"TestSplice":                          "wants package net's own call of splice",
	"TestBuffers_WriteTo":                 "counts the calls of writev",
	"TestDialerDualStackFDLeak":           "counts sockets straight after Close, which a lifeline may outlast",
}

const oneSendfile = "wants a single call of sendfile for the whole copy"

// onLoopback are the tests of package net whose bytes cross loopback in any mode. They have
// nearly all of the package's bytes, and so are left out of its count.
var onLoopback = []string{
	"TestSplice",                    // gives descriptors to children, so that 5 GiB go through relays
	"TestSendfile.*",                // sends a file straight after Accept, before the dialer has called
	"TestEndlessWrite",              // writes on the kernel's socket itself
	"TestWriteTimeoutMustNotReturn", // accepts nothing
	"TestAllocs",                    // is UDP
}

// outcome is how a test has ended.
type outcome struct{ action, output string }

// runTests runs a package's tests in a network that has only loopback, and returns its bytes too.
func runTests(t *testing.T, dir, program string, env ...string) (outcomes map[string]outcome, byLoopback int) {
	t.Helper()
	const script = `ip link set lo up && go tool test2json "$0" -test.short -test.v=test2json -test.timeout=10m -test.skip="$SKIP"; grep lo: /proc/net/dev >&2`
	r := run(t, dir, append(env, "unshare", "--net", "--map-root-user", "sh", "-c", script, program)...)
	outcomes = map[string]outcome{}
	for line := range strings.Lines(r.stdout) {
		var event struct{ Test, Action, Output string }
		require.NoError(t, json.Unmarshal([]byte(line), &event))
		o := outcomes[event.Test]
		if o.output += event.Output; event.Action != "output" {
			o.action = event.Action
		}
		outcomes[event.Test] = o
	}
	_, counters, _ := strings.Cut(r.stderr, "lo:")
	byLoopback, err := strconv.Atoi(strings.Fields(counters)[0])
	require.NoError(t, err)
	return outcomes, byLoopback
}

// compare requires each test to pass that has passed for plain Go.
func compare(t *testing.T, mode string, reference, got map[string]outcome) {
	t.Helper()
	passed, wanted := 0, 0
	for test, want := range reference {
		top, _, _ := strings.Cut(test, "/")
		switch {
		case want.action != "pass", test == "":
			continue
		case got[test].action == "pass":
			passed++
		case inspecting[top] != "":
			t.Logf("%s: %s %s", mode, test, inspecting[top])
		default:
			t.Errorf("%s: %s ends in %q:\n%s", mode, test, got[test].action, got[test].output)
		}
		wanted++
	}
	t.Logf("%s: %d of %d tests and subtests pass", mode, passed, wanted)
	assert.Positive(t, passed)
}

func TestTheStandardLibrarysTests(t *testing.T) {
	needFull(t)
	plain, converted := t.TempDir(), t.TempDir()
	run(t, ".", append([]string{"go", "test", "-vet=off", "-c", "-o", plain}, stdPackages...)...)
	run(t, ".", append([]string{tool(t), "go", "test", "-vet=off", "-c", "-o", converted}, stdPackages...)...)
	for _, pkg := range stdPackages {
		t.Run(strings.ReplaceAll(pkg, "/", "-"), func(t *testing.T) {
			dir, name := filepath.Join(strings.TrimSpace(run(t, ".", "go", "env", "GOROOT").stdout), "src", pkg), path.Base(pkg)+".test"
			reference, all := runTests(t, dir, filepath.Join(plain, name))
			for _, mode := range []string{"background", "dial"} {
				got, byLoopback := runTests(t, dir, filepath.Join(converted, name), "RDMANET_UPGRADE="+mode)
				compare(t, mode, reference, got)
				if mode == "dial" && pkg == "net" {
					skip := "SKIP=^(" + strings.Join(onLoopback, "|") + ")$"
					_, all = runTests(t, dir, filepath.Join(plain, name), skip)
					_, byLoopback = runTests(t, dir, filepath.Join(converted, name), skip, "RDMANET_UPGRADE=dial")
				}
				if t.Logf("%s: loopback carried %d bytes, and %d for plain Go", mode, byLoopback, all); mode == "dial" {
					assert.Less(t, byLoopback, all*3/4, "bytes go by shared memory")
				}
				assert.NotContains(t, got[""].output, "goroutine ", "%s: the package's own check for leaks", mode)
			}
		})
	}
}
