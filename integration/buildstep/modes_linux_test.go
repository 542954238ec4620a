//go:build amd64 || arm64

package buildstep

import (
	"archive/zip"
	"bytes"
	"debug/buildinfo"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
)

// The releases of Go at either end of the tool's range.
const oldest, newest = "go1.24.0", "go1.27.3"

// build takes variables and flags, and returns the program and what the tool has said.
func build(t *testing.T, dir string, words ...string) (program, notes string) {
	t.Helper()
	program = filepath.Join(t.TempDir(), "program")
	flags := slices.DeleteFunc(slices.Clone(words), variable.MatchString)
	return program, run(t, dir, slices.Concat(words[:len(words)-len(flags)], []string{tool(t), "go", "build", "-o", program}, flags)...).stderr
}

func checkRuns(t *testing.T, program string) {
	t.Helper()
	startHere(t, program).checkUpgraded(t, "busy", "Dial", "read", "File")
}

func TestModes(t *testing.T) {
	needFull(t)
	for name, c := range map[string]struct {
		words            []string
		transports, note string
	}{
		"race":               {[]string{"-race"}, withRDMA, ""},
		"cover":              {[]string{"-cover"}, withRDMA, ""},
		"coverpkg":           {[]string{"-coverpkg=all"}, withRDMA, ""},
		"trimpath":           {[]string{"-trimpath"}, withRDMA, ""},
		"unoptimized":        {[]string{"-gcflags=all=-N -l"}, withRDMA, ""},
		"no-cgo":             {[]string{"CGO_ENABLED=0"}, withoutRDMA, "since cgo is off"},
		"netgo":              {[]string{"-tags=netgo"}, withoutRDMA, "since it has the tag netgo"},
		"oldest":             {[]string{"GOTOOLCHAIN=" + oldest}, withRDMA, ""},
		"oldest-race":        {[]string{"GOTOOLCHAIN=" + oldest, "-race"}, withRDMA, ""},
		"newest-race":        {[]string{"GOTOOLCHAIN=" + newest, "-race"}, withRDMA, ""},
		"oldest-unoptimized": {[]string{"GOTOOLCHAIN=" + oldest, "-gcflags=all=-N -l"}, withRDMA, ""},
		"newest-unoptimized": {[]string{"GOTOOLCHAIN=" + newest, "-gcflags=all=-N -l"}, withRDMA, ""},
		"newest":             {[]string{"GOTOOLCHAIN=" + newest}, withRDMA, ""},
	} {
		t.Run(name, func(t *testing.T) {
			program, notes := build(t, source, c.words...)
			if assert.Contains(t, notes, c.note); c.note == "" {
				assert.NotContains(t, notes, "rdmanet")
			}
			if version, ok := strings.CutPrefix(c.words[0], "GOTOOLCHAIN="); ok {
				requireVersion(t, program, version)
			}
			requireIdentity(t, program, c.transports)
			checkEveryWay(t, lab.Loopback(), lab.Loopback(), program, "GOCOVERDIR="+t.TempDir())
			checkGoroutines(t, program, "GOCOVERDIR="+t.TempDir())
		})
	}
}

func requireVersion(t *testing.T, program, version string) {
	t.Helper()
	info, err := buildinfo.ReadFile(program)
	require.NoError(t, err)
	require.Equal(t, version, info.GoVersion)
}

func TestCrossCompiling(t *testing.T) {
	needFull(t)
	t.Run("arm64", func(t *testing.T) { // its frames are the largest that must not split the stack
		program, _ := build(t, source, "GOARCH=arm64", "CGO_ENABLED=0", "-tags=rdmanet_dlopen", "-gcflags=all=-N -l")
		requireIdentity(t, program, withRDMA)
	})
	t.Run("windows", func(t *testing.T) {
		dir := write(t, t.TempDir(), map[string]string{"main.go": "package main\n\nimport _ \"net\"\n\nfunc main() {}\n"})
		program, notes := build(t, dir, "GOOS=windows", "main.go")
		assert.Contains(t, notes, "uses plain TCP")
		assert.Contains(t, attempt(t, ".", tool(t), "identify", program).stderr, "was not built by")
	})
}

func read(t *testing.T, name string) string {
	t.Helper()
	text, err := os.ReadFile(name)
	require.NoError(t, err)
	return string(text)
}

// module returns the files of a module that has the program, and knows nothing of rdmanet.
func module(t *testing.T, requirements ...string) map[string]string {
	t.Helper()
	versions := run(t, ".", slices.Concat([]string{"go", "list", "-m", "golang.org/x/sys"}, requirements)...).stdout
	files := map[string]string{"go.mod": "module example.com/ways\n\ngo 1.24\n\nrequire (\n" + versions + ")\n", "go.sum": read(t, "../go.sum")}
	for _, name := range []string{"main.go", "conn.go", "raw.go", "descriptor.go"} {
		files[name] = read(t, filepath.Join(source, name))
	}
	return files
}

func filesOf(t *testing.T, dir string) map[string]string {
	t.Helper()
	files := map[string]string{}
	require.NoError(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files[name] = read(t, filepath.Join(dir, name))
		}
		return err
	}))
	return files
}

func TestVendoring(t *testing.T) {
	needFull(t)
	dir := write(t, t.TempDir(), module(t))
	run(t, dir, tool(t), "go", "mod", "vendor")
	before, modules := filesOf(t, dir), t.TempDir()
	program, _ := build(t, dir, "GOPROXY=off", "GOMODCACHE="+modules)
	checkRuns(t, program)
	assert.True(t, assert.ObjectsAreEqual(before, filesOf(t, dir)), "the module has changed")
	assert.Empty(t, filesOf(t, modules))
}

func TestWorkspace(t *testing.T) {
	needFull(t)
	dir := write(t, t.TempDir(), map[string]string{
		"go.work":      "go 1.24\n\ntoolchain " + newest + "\n\nuse ./ways\nuse ./other\n",
		"other/go.mod": "module other\n\ngo 1.24\n",
	})
	write(t, filepath.Join(dir, "ways"), module(t))
	program := filepath.Join(t.TempDir(), "program")
	run(t, ".", "GOTOOLCHAIN=auto", tool(t), "go", "-C", filepath.Join(dir, "other"), "build", "-o", program, "example.com/ways")
	requireVersion(t, program, newest)
	checkRuns(t, program)
}

func TestGoTestVetsAndCovers(t *testing.T) {
	needFull(t)
	files := module(t)
	files["main_test.go"] = `package main

import (
	"net"
	"os"
	"testing"
)

func TestLeavesTCP(t *testing.T) {
	a, b := tcpPair()
	go echo(b.(*net.TCPConn))
	keepBusy(a.(*net.TCPConn), must(os.Open("/dev/urandom")))
}
`
	r := run(t, write(t, t.TempDir(), files), tool(t), "go", "test", "-cover", "-timeout=1m")
	assert.Regexp(t, `(?s)PASS.*coverage: \d`, r.stdout)
}

// publish returns the variables by which a go command finds a module, and otherwise only what
// has been downloaded before.
func publish(t *testing.T, path, version string, files map[string]string) []string {
	t.Helper()
	var packed bytes.Buffer
	archive := zip.NewWriter(&packed)
	for name, text := range files {
		w, err := archive.Create(path + "@" + version + "/" + name)
		require.NoError(t, err)
		_, err = w.Write([]byte(text))
		require.NoError(t, err)
	}
	require.NoError(t, archive.Close())
	at := path + "/@v/"
	proxy := write(t, t.TempDir(), map[string]string{
		at + "list":            version + "\n",
		at + version + ".info": `{"Version":"` + version + `"}`,
		at + version + ".mod":  files["go.mod"],
		at + version + ".zip":  packed.String(),
		// A go command that has to switch looks here, and then on PATH.
		"golang.org/toolchain/@v/list": "v0.0.1-" + newest + ".linux-amd64\nv0.0.1-" + newest + ".linux-arm64\n",
	})
	downloads := filepath.Join(strings.TrimSpace(run(t, ".", "go", "env", "GOMODCACHE").stdout), "cache", "download")
	return []string{
		"GOPROXY=file://" + proxy + ",file://" + downloads, "GOSUMDB=off", "GOFLAGS=-modcacherw", "GOMODCACHE=" + t.TempDir(),
	}
}

// onPath returns a variable by which a go command finds toolchains without a download.
func onPath(t *testing.T, versions ...string) string {
	t.Helper()
	bin := t.TempDir()
	for _, version := range versions {
		root := strings.TrimSpace(run(t, ".", "GOTOOLCHAIN="+version, "go", "env", "GOROOT").stdout)
		require.NoError(t, os.Symlink(filepath.Join(root, "bin", "go"), filepath.Join(bin, version)))
	}
	return "PATH=" + bin + ":" + os.Getenv("PATH")
}

func TestInstallingAVersion(t *testing.T) {
	needFull(t)
	local := strings.TrimSpace(run(t, ".", "GOTOOLCHAIN=local", "go", "env", "GOVERSION").stdout)
	for name, c := range map[string]struct{ toolchain, here, language, want string }{
		"local":           {"auto", "1.24", "1.24", local},
		"chosen":          {oldest, "1.24", "1.24", oldest},
		"needed":          {oldest + "+auto", "1.24", newest[2:], newest},
		"needed-here-too": {oldest + "+auto", newest[2:], newest[2:], newest},
	} {
		t.Run(name, func(t *testing.T) {
			files, bin := module(t), t.TempDir()
			files["go.mod"] = strings.Replace(files["go.mod"], "go 1.24", "go "+c.language, 1)
			env := append(publish(t, "example.com/ways", "v1.0.0", files), onPath(t, oldest, newest), "GOBIN="+bin, "GOTOOLCHAIN="+c.toolchain)
			dir := write(t, t.TempDir(), map[string]string{"go.mod": "module here\n\ngo " + c.here + "\n"})
			run(t, dir, append(env, tool(t), "go", "install", "example.com/ways@latest")...)
			requireVersion(t, filepath.Join(bin, "ways"), c.want)
			checkRuns(t, filepath.Join(bin, "ways"))
		})
	}
}

func TestToolFromAModuleZip(t *testing.T) {
	needFull(t)
	files := map[string]string{}
	for name := range strings.Lines(run(t, "../..", "git", "ls-files", "--", ":!integration", ":!bench", ":!.ci").stdout) {
		name = strings.TrimSpace(name)
		files[name] = read(t, filepath.Join("../..", name))
	}
	bin, env := t.TempDir(), publish(t, "github.com/go-rdma/rdma", "v0.1.0", files)
	run(t, t.TempDir(), append(env, "GOBIN="+bin, "go", "install", "github.com/go-rdma/rdma/cmd/rdmanet@v0.1.0")...)
	require.NoError(t, os.RemoveAll(strings.TrimPrefix(env[len(env)-1], "GOMODCACHE=")))

	dir := write(t, t.TempDir(), module(t))
	run(t, dir, "GOPROXY=off", filepath.Join(bin, "rdmanet"), "go", "build")
	checkRuns(t, filepath.Join(dir, "ways"))
}

func TestSeveralBuildsAtOnce(t *testing.T) {
	needFull(t)
	// The cache has go's files, and none of the tool's.
	convertedWays(t)
	cache, theirs := t.TempDir(), strings.TrimSpace(run(t, ".", "go", "env", "GOCACHE").stdout)
	folders, err := filepath.Glob(filepath.Join(theirs, "??"))
	require.NoError(t, err)
	for _, folder := range folders {
		require.NoError(t, os.Symlink(folder, filepath.Join(cache, filepath.Base(folder))))
	}
	var builds sync.WaitGroup
	rdmanet, programs := tool(t), []string{t.TempDir(), t.TempDir(), t.TempDir(), t.TempDir()}
	for _, bin := range programs {
		builds.Add(1)
		go func() {
			defer builds.Done()
			assert.Zero(t, attempt(t, source, "GOCACHE="+cache, rdmanet, "go", "build", "-o", bin))
		}()
	}
	builds.Wait()
	for _, bin := range programs {
		checkRuns(t, filepath.Join(bin, "ways"))
	}
	made, err := os.ReadDir(filepath.Join(cache, "rdmanet"))
	require.NoError(t, err)
	assert.Len(t, made, 1)
}

func TestAProgramWithItsOwnPurego(t *testing.T) {
	needFull(t)
	files := module(t, "github.com/ebitengine/purego")
	files["purego.go"] = `package main

import "github.com/ebitengine/purego"

func init() {
	var abs func(int32) int32
	purego.RegisterLibFunc(&abs, must(purego.Dlopen("libc.so.6", purego.RTLD_NOW)), "abs")
	if abs(-3) != 3 || purego.NewCallback(func() {}) == 0 {
		panic("purego is broken")
	}
}
`
	dir := write(t, t.TempDir(), files)
	for transports, builds := range map[string][][]string{
		withRDMA:    {{"CGO_ENABLED=1"}, {"CGO_ENABLED=0", "-tags=rdmanet_dlopen,rdmanet_ownpurego"}},
		withoutRDMA: {{"CGO_ENABLED=0"}},
	} {
		for _, words := range builds {
			program, _ := build(t, dir, words...)
			requireIdentity(t, program, transports)
			checkRuns(t, program)
		}
	}
	r := attempt(t, dir, "CGO_ENABLED=0", tool(t), "go", "build", "-tags=rdmanet_dlopen")
	assert.Equal(t, 1, r.status)
	assert.Contains(t, r.stderr, "a-program-that-has-purego-needs-the-tag-rdmanet_ownpurego")
}
