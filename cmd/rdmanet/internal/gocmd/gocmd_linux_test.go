package gocmd

import (
	"bytes"
	"encoding/json"
	"go/build"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/cmd/rdmanet/internal/goroot"
)

// fakeToolchain has copies of the packages that the tool reads, and no others.
func fakeToolchain(t *testing.T) environment {
	t.Helper()
	root := t.TempDir()
	for _, pkg := range []string{"net", "syscall", "internal/poll", "runtime", "cmd/vendor/golang.org/x/sys/unix"} {
		require.NoError(t, os.MkdirAll(filepath.Join(root, "src", pkg), 0o777))
		files, err := filepath.Glob(filepath.Join(build.Default.GOROOT, "src", pkg, "*.go"))
		require.NoError(t, err)
		for _, file := range files {
			if strings.HasSuffix(file, "_test.go") || strings.HasPrefix(filepath.Base(file), "z") || strings.HasPrefix(pkg, "cmd/") {
				continue
			}
			text, err := os.ReadFile(file)
			require.NoError(t, err)
			require.NoError(t, os.WriteFile(filepath.Join(root, "src", pkg, filepath.Base(file)), text, 0o666))
		}
	}
	return environment{GOROOT: root, GOVERSION: Newest + ".1", GOOS: "linux", GOARCH: "amd64", GOCACHE: t.TempDir(), Cgo: "1"}
}

// prepare runs with a go command that knows only how to print env.
func prepare(t *testing.T, env environment, args ...string) (c Command, notes string, err error) {
	t.Helper()
	text, err := json.Marshal(env)
	require.NoError(t, err)
	bin := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(bin, "go"), []byte("#!/bin/sh\necho \"$FAKE_ENV\"\n"), 0o777))
	t.Setenv("FAKE_ENV", string(text))
	t.Setenv("PATH", bin)
	var said bytes.Buffer
	c, err = Prepare(args, &said)
	return c, said.String(), err
}

func (c Command) root() string {
	for _, variable := range c.Env {
		if root, ok := strings.CutPrefix(variable, "GOROOT="); ok {
			return root
		}
	}
	return ""
}

func (c Command) isConverted() bool {
	return goroot.Origin(c.root()) != c.root()
}

func TestNotes(t *testing.T) {
	toolchain := fakeToolchain(t)
	for _, c := range []struct {
		args      string
		change    func(*environment)
		note      string
		converted bool
	}{
		{"build .", func(*environment) {}, "^$", true},
		{"test", func(e *environment) { e.GOARCH, e.GOVERSION = "arm64", Oldest+".0 X:synctest" }, "^$", true},
		{"vet .", func(e *environment) { e.Cgo = "0" }, "^$", false},
		{"install .", func(e *environment) { e.Cgo = "0" }, "no RDMA, since cgo is off.*-tags rdmanet_dlopen", true},
		{"run -tags rdmanet_dlopen .", func(e *environment) { e.Cgo = "0" }, "^$", true},
		{"build", func(e *environment) { e.GOFLAGS = "-tags=netgo" }, "no RDMA, since it has the tag netgo.*rdmanet_dlopen", true},
		{"build", func(e *environment) { e.GOOS = "windows" }, "windows/amd64 uses plain TCP.*linux/amd64", false},
		{"build", func(e *environment) { e.GOARCH = "386" }, "linux/386 uses plain TCP", false},
		{"build", func(e *environment) { e.GOVERSION = "go1.100rc1" }, "warning: go1.100rc1 is newer", true},
		{"build", func(e *environment) { e.GOVERSION = "devel go1.99-abcdef Mon" }, "warning: devel go1.99.* is newer", true},
	} {
		env := toolchain
		c.change(&env)
		command, notes, err := prepare(t, env, strings.Fields(c.args)...)
		require.NoError(t, err)
		assert.Regexp(t, c.note, notes, c.args)
		assert.LessOrEqual(t, strings.Count(notes, "\n"), 1)
		assert.Equal(t, strings.Fields(c.args), command.Args)
		assert.Equal(t, c.converted, command.isConverted(), "%s: %+v", c.args, env)
	}
}

func TestAProgramThatTheToolRunsMayCallIt(t *testing.T) {
	env := fakeToolchain(t)
	outer, _, err := prepare(t, env, "test")
	require.NoError(t, err)
	t.Setenv("GOROOT", outer.root())
	inner, _, err := prepare(t, env, "list")
	require.NoError(t, err)
	assert.Equal(t, env.GOROOT, inner.root())
}

func TestRefusals(t *testing.T) {
	toolchain := fakeToolchain(t)
	refused := func(t *testing.T, env environment, why string) {
		t.Helper()
		_, notes, err := prepare(t, env, "build")
		require.Error(t, err)
		assert.Regexp(t, why, err.Error())
		assert.Empty(t, notes)
	}
	old, uncached, later := toolchain, toolchain, toolchain
	old.GOVERSION, uncached.GOCACHE, later.GOVERSION = "go1.23.12", "off", "go1.99.0"
	refused(t, old, "go1.23.12 is too old.*GOTOOLCHAIN=go1.24.0")
	refused(t, uncached, `GOCACHE is "off"`)

	for name, c := range map[string]struct{ file, old, new, why string }{
		"changed": {"syscall/syscall_linux.go", "func Syscall6(trap,", "func Syscall6(number,", "Syscall6.* 0 times"},
		"runtime": {"runtime/proc.go", "isSystemGoroutine(newg, false)", "isSystemGoroutine(newg)", "package runtime .* 0 times"},
		"twice":   {"net/tcpsock.go", "package net", "package net // &TCPConn{conn{fd}}", "2 times"},
		"method":  {"net/tcpsock.go", "type TCPAddr struct", "func (*TCPConn) Peek() {}\ntype TCPAddr struct", "new method, Peek"},
	} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(toolchain.GOROOT, "src", c.file)
			text, err := os.ReadFile(path)
			require.NoError(t, err)
			require.NoError(t, os.WriteFile(path, []byte(strings.Replace(string(text), c.old, c.new, 1)), 0o666))
			refused(t, later, "go1.99.0 .* not as expected .*"+c.why+".*install a newer rdmanet")
			require.NoError(t, os.WriteFile(path, text, 0o666))
		})
	}
	left, err := os.ReadDir(toolchain.GOCACHE)
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestFindGoSkipsTheTool(t *testing.T) {
	self, err := os.Executable()
	require.NoError(t, err)
	link, other, own := t.TempDir(), t.TempDir(), t.TempDir()
	require.NoError(t, os.Symlink(self, filepath.Join(link, "go")))
	require.NoError(t, os.WriteFile(filepath.Join(other, filepath.Base(self)), nil, 0o777))
	require.NoError(t, os.Symlink(filepath.Base(self), filepath.Join(other, "go")))
	require.NoError(t, os.WriteFile(filepath.Join(own, "go"), nil, 0o777))

	t.Setenv("PATH", link+":"+other)
	_, err = FindGo()
	require.ErrorContains(t, err, "no go command on PATH")
	t.Setenv("PATH", link+":"+other+":"+own)
	path, err := FindGo()
	require.NoError(t, err)
	assert.Equal(t, filepath.Join(own, "go"), path)
}
