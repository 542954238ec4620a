package release

import (
	"fmt"
	"go/doc"
	"go/parser"
	"go/token"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
)

func TestMain(m *testing.M) { lab.Main(m, nil) }

// A release is the name of a folder in testdata.
type release string

// A check runs programs of a release.
type check struct {
	programs []string // their folders in the release
	run      func(t *testing.T, paths []string)
}

var hostChecks = []check{
	{[]string{"examples/quickstart"}, quickstart},
	{[]string{"examples/grpc/server", "examples/grpc/client"}, grpcPair},
	{[]string{"examples/http"}, prints("hello over shm\n")},
	{[]string{"examples/yamux"}, prints("one over shm\ntwo over shm\nthree over shm\n")},
	{[]string{"examples/wordcount"}, wordcount},
}

var deviceChecks = []check{
	{[]string{"examples/quickstart"}, quickstartOnRDMA},
	{[]string{"examples/rping"}, rping},
	{[]string{"verbs"}, verbsExample},
}

func TestPrograms(t *testing.T) { runChecks(t, hostChecks) }

func TestRDMAPrograms(t *testing.T) {
	lab.RequireRDMA(t)
	runChecks(t, deviceChecks)
}

func runChecks(t *testing.T, checks []check) {
	eachRelease(t, func(t *testing.T, r release) {
		for _, c := range checks {
			t.Run(c.programs[0], func(t *testing.T) {
				var paths []string
				for _, dir := range c.programs {
					paths = append(paths, lab.Program(t, filepath.Join("integration/release", r.dir(), dir)))
				}
				c.run(t, paths)
			})
		}
	})
}

func TestEveryProgramHasACheck(t *testing.T) {
	checked := map[string]bool{}
	for _, c := range slices.Concat(hostChecks, deviceChecks) {
		for _, dir := range c.programs {
			checked[dir] = true
		}
	}
	eachRelease(t, func(t *testing.T, r release) {
		programs := map[string]bool{}
		for _, file := range r.files(t) {
			if strings.HasSuffix(file, ".go") && !strings.HasSuffix(file, "_test.go") {
				programs[filepath.Dir(file)] = true
			}
		}
		assert.ElementsMatch(t, slices.Collect(maps.Keys(checked)), slices.Collect(maps.Keys(programs)))
	})
}

// go test compiles every example, and runs those that declare their output.
func TestPackageExamples(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		var packages []string
		runnable := 0
		for _, file := range r.files(t) {
			if filepath.Base(file) != "example_test.go" {
				continue
			}
			path := filepath.Join(r.dir(), file)
			packages = append(packages, "./"+filepath.Dir(path))
			source, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.ParseComments)
			require.NoError(t, err)
			for _, example := range doc.Examples(source) {
				if example.Output != "" {
					runnable++
				}
			}
		}
		require.Positive(t, runnable)
		test := exec.CommandContext(t.Context(), "go", append([]string{"test", "-v", "-vet=off", "-count=1", "-timeout=2m"}, packages...)...)
		test.Env = append(test.Environ(), env("")...)
		out, err := test.CombinedOutput()
		require.NoError(t, err, "%s", out)
		assert.Equal(t, runnable, strings.Count(string(out), "--- PASS: Example"), "%s", out)
	})
}

func eachRelease(t *testing.T, test func(*testing.T, release)) {
	if !lab.Emulated() {
		dependOnTheWorkingTree(t)
	}
	releases, err := os.ReadDir("testdata")
	require.NoError(t, err)
	require.NotEmpty(t, releases)
	for _, r := range releases {
		t.Run(r.Name(), func(t *testing.T) { test(t, release(r.Name())) })
	}
}

// dependOnTheWorkingTree keeps go test from reusing a result after the library has
// changed. Its cache sees the folders that a test reads, and not what a child compiles.
func dependOnTheWorkingTree(t *testing.T) {
	require.NoError(t, fs.WalkDir(os.DirFS("../.."), ".", func(path string, d fs.DirEntry, err error) error {
		if err == nil && d.IsDir() && path != "." && strings.HasPrefix(d.Name(), ".") {
			return fs.SkipDir
		}
		return err
	}))
}

func (r release) dir() string { return filepath.Join("testdata", string(r)) }

func (r release) files(t *testing.T) (files []string) {
	require.NoError(t, fs.WalkDir(os.DirFS(r.dir()), ".", func(path string, d fs.DirEntry, err error) error {
		if err == nil && !d.IsDir() {
			files = append(files, path)
		}
		return err
	}))
	return files
}

// env allows the given transports, or all if none is given, with time limits that
// a busy machine does not reach by accident.
func env(transports string) []string {
	return []string{"RDMANET_TRANSPORTS=" + transports, "RDMANET_SETUP_TIMEOUT=20s", "RDMANET_STALL_TIMEOUT=20s"}
}

// output runs a program that must succeed, and returns what it printed.
func output(t *testing.T, env []string, argv ...string) string {
	t.Helper()
	p := lab.Loopback().Exec(t, lab.Options{Env: env}, argv...)
	require.NoError(t, p.Wait(t))
	return p.Output()
}

func prints(want string) func(*testing.T, []string) {
	return func(t *testing.T, paths []string) { assert.Equal(t, want, output(t, env(""), paths[0])) }
}

func requireQuickstart(t *testing.T, path, transports, want string) {
	assert.Regexp(t, fmt.Sprintf(`^gRPC +%[1]sHTTP +%[1]syamux +%[1]s$`, want), output(t, env(transports), path))
}

const roundTrip = ` +\d+\.\d µs per round trip\n`

func quickstart(t *testing.T, paths []string) {
	requireQuickstart(t, paths[0], "", "shm"+roundTrip)
	requireQuickstart(t, paths[0], "tcp", "tcp"+roundTrip+` +reason: disabled: .+\n`)
}

func quickstartOnRDMA(t *testing.T, paths []string) {
	requireQuickstart(t, paths[0], "rdma", "rdma"+roundTrip)
}

func grpcPair(t *testing.T, paths []string) {
	server := lab.Loopback().Exec(t, lab.Options{Env: env("")}, paths[0], "-listen", "127.0.0.1:0")
	address, ok := strings.CutPrefix(server.Line(t), "listening on ")
	require.True(t, ok)
	assert.Regexp(t, "^SERVING over shm\n", output(t, env(""), paths[1], "-target", address))
	assert.Equal(t, "/grpc.health.v1.Health/Check over shm", server.Line(t))
}

func wordcount(t *testing.T, paths []string) {
	text := filepath.Join(t.TempDir(), "text")
	require.NoError(t, os.WriteFile(text, []byte(strings.Repeat("to be or\nnot to be\n", 50)), 0o600))
	const want = "be 100\nnot 50\nor 50\nto 100\n"
	assert.Equal(t, want, output(t, env(""), paths[0], text))
	t.Run("mpirun", func(t *testing.T) {
		if _, err := exec.LookPath("mpirun"); err != nil && os.Getenv("RDMALAB_MPIRUN_REQUIRED") == "" {
			t.Skip("needs mpirun, from Debian's openmpi-bin")
		}
		// The two options let mpirun itself start on a small machine, and as root.
		assert.Equal(t, want, output(t, env(""), "mpirun", "--oversubscribe", "--allow-run-as-root", "-n", "3", paths[0], text))
	})
}

func rping(t *testing.T, paths []string) {
	here, peer := lab.RDMAHosts(t)
	const port = "7171"
	options := lab.Options{Args: []string{"-v", "-a", peer.Addr().String(), "-p", port, "-C", "2", "-S", "32"}}
	server := peer.Exec(t, options, paths[0], "-s")
	peer.Run(t, "until rdma resource show cm_id | grep -q 'LISTEN.*:"+port+"'; do sleep 0.1; done")
	client := here.Exec(t, options, paths[0], "-c")
	require.NoError(t, client.Wait(t))
	require.NoError(t, server.Wait(t))
	const want = "%[1]sping data: rdma-ping-0: ABCDEFGHIJKLMNOPQR\n%[1]sping data: rdma-ping-1: BCDEFGHIJKLMNOPQRS\n"
	assert.Equal(t, fmt.Sprintf(want, ""), client.Output())
	assert.Equal(t, fmt.Sprintf(want, "server "), server.Output())
}

func verbsExample(t *testing.T, paths []string) {
	assert.Equal(t, "hello\nworld\n", output(t, []string{"RDMA_ADDR=" + lab.RequireRDMA(t).String()}, paths[0]))
}
