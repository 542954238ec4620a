// Package gocmd prepares a run of the user's own go command on the tool's GOROOT.
package gocmd

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"go/version"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/go-rdma/rdma/cmd/rdmanet/internal/goroot"
)

// The releases of Go that the tool has been tested with.
const (
	Oldest = "go1.24"
	Newest = "go1.27"
)

// Command is what to run in the tool's place.
type Command struct {
	Path string
	Args []string // without the program's name
	Env  []string
}

// environment is what `go env` says.
type environment struct {
	GOROOT, GOVERSION, GOOS, GOARCH, GOFLAGS, GOCACHE string
	Cgo                                               string `json:"CGO_ENABLED"`
}

// Prepare returns the go command for these arguments. It writes a line to notes for whatever
// the result will lack.
func Prepare(args []string, notes io.Writer) (Command, error) {
	path, err := FindGo()
	if err != nil {
		return Command{}, err
	}
	plain, line := Command{Path: path, Args: args, Env: os.Environ()}, parse(args)
	if root := os.Getenv("GOROOT"); goroot.Origin(root) != root { // a program that the tool runs has called it
		plain = plain.with("GOROOT=" + goroot.Origin(root))
	}
	if !slices.Contains([]string{"build", "install", "run", "test"}, line.verb) {
		return plain, nil
	}
	env, err := plain.environment(line)
	if err != nil {
		return Command{}, err
	}
	if env.GOOS != "linux" || env.GOARCH != "amd64" && env.GOARCH != "arm64" {
		fmt.Fprintf(notes, "rdmanet: this build for %s/%s uses plain TCP; for more, build for linux/amd64 or linux/arm64\n", env.GOOS, env.GOARCH)
		return plain, nil
	}
	root, err := env.makeRoot(notes)
	if err != nil {
		return Command{}, err
	}
	switch tags := line.tagsWith(env.GOFLAGS); {
	case slices.Contains(tags, "rdmanet_dlopen"):
	case env.Cgo != "1":
		fmt.Fprintln(notes, "rdmanet: this build has shared memory and no RDMA, since cgo is off; "+
			"for RDMA set CGO_ENABLED=1 and have a C compiler, or add -tags rdmanet_dlopen")
	case slices.Contains(tags, "netgo"):
		fmt.Fprintln(notes, "rdmanet: this build has shared memory and no RDMA, since it has the tag netgo; "+
			"for RDMA add the tag rdmanet_dlopen, which links it dynamically")
	}
	// The toolchain has been chosen. Another switch would leave our GOROOT behind.
	plain.Path = filepath.Join(env.GOROOT, "bin", filepath.Base(path))
	return plain.with("GOROOT="+root, "GOTOOLCHAIN=local"), nil
}

// FindGo returns the first go command on PATH that is not this tool under that name.
func FindGo() (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	own, _ := os.Stat(self)
	for _, folder := range filepath.SplitList(os.Getenv("PATH")) {
		path, err := exec.LookPath(filepath.Join(folder, "go"))
		if err != nil || !filepath.IsAbs(folder) {
			continue
		}
		target, _ := filepath.EvalSymlinks(path)
		// A link may lead to another copy of the tool.
		isCopy := filepath.Base(target) == filepath.Base(self) && filepath.Base(target) != filepath.Base(path)
		if info, _ := os.Stat(path); !os.SameFile(info, own) && !isCopy && !callsTheTool(path, info) {
			return path, nil
		}
	}
	return "", errors.New("there is no go command on PATH: install Go 1.24 or later")
}

var toolCall = regexp.MustCompile(`(?s)^#!.*rdmanet["']? +go\b`)

// callsTheTool reports whether a go command is a script that runs `rdmanet go`.
func callsTheTool(path string, info os.FileInfo) bool {
	if info == nil || info.Size() > 64<<10 {
		return false
	}
	text, _ := os.ReadFile(path)
	return toolCall.Match(text)
}

func (c Command) with(variables ...string) Command {
	for _, variable := range variables {
		name, _, _ := strings.Cut(variable, "=")
		c.Env = append(slices.DeleteFunc(slices.Clone(c.Env), func(v string) bool { return strings.HasPrefix(v, name+"=") }), variable)
	}
	return c
}

func (c Command) output(args ...string) (stdout, stderr []byte, err error) {
	cmd := exec.Command(c.Path, args...)
	var complaints bytes.Buffer
	cmd.Env, cmd.Stderr = c.Env, &complaints
	stdout, err = cmd.Output()
	return stdout, complaints.Bytes(), err
}

// switching finds the last toolchain that the go command has turned to.
var switching = regexp.MustCompile(`(?s).*(?:; switching|upgrading toolchain) to (go\S+)`)

// environment asks the toolchain that the command would use.
func (c Command) environment(line commandLine) (env environment, err error) {
	if line.versioned != "" {
		// That depends on the named module, and in later releases on the current one too. go
		// chooses it before it finds fault with a flag.
		_, said, _ := c.with("GODEBUG="+os.Getenv("GODEBUG")+",toolchaintrace=1").output(line.verb, "-toolchain=?", line.versioned)
		if found := switching.FindSubmatch(said); found != nil {
			c = c.with("GOTOOLCHAIN=" + string(found[1]))
		}
		empty, err := os.MkdirTemp("", "rdmanet-")
		if err != nil {
			return env, err
		}
		defer os.RemoveAll(empty)
		if err := os.WriteFile(filepath.Join(empty, "go.mod"), []byte("module empty\n"), 0o666); err != nil {
			return env, err
		}
		c, line.chdir = c.with("GOWORK=off"), []string{"-C", empty}
	}
	text, said, err := c.output(slices.Concat(line.chdir, strings.Fields("env -json GOROOT GOVERSION GOOS GOARCH GOFLAGS GOCACHE CGO_ENABLED"))...)
	if err != nil {
		return env, fmt.Errorf("go env: %w: %s", err, bytes.TrimSpace(said))
	}
	return env, json.Unmarshal(text, &env)
}

var release = regexp.MustCompile(`go1\.\d+`)

func (env environment) makeRoot(notes io.Writer) (string, error) {
	language := release.FindString(env.GOVERSION)
	if version.Compare(language, Oldest) < 0 {
		return "", fmt.Errorf("%s is too old: use %s or later, as with GOTOOLCHAIN=%s.0", env.GOVERSION, Oldest, Oldest)
	}
	if !filepath.IsAbs(env.GOCACHE) {
		return "", fmt.Errorf("GOCACHE is %q: set it to a folder, by its absolute path", env.GOCACHE)
	}
	root, err := goroot.Make(env.GOROOT, filepath.Join(env.GOCACHE, "rdmanet"))
	if unexpected := new(goroot.UnexpectedError); errors.As(err, &unexpected) {
		return "", fmt.Errorf("the standard library of %s in %s is not as expected (%w): install a newer rdmanet, or use an unchanged %s to %s, "+
			"as with GOTOOLCHAIN=%s.0", env.GOVERSION, env.GOROOT, err, Oldest, Newest, Newest)
	}
	if err == nil && version.Compare(language, Newest) > 0 {
		fmt.Fprintf(notes, "rdmanet: warning: %s is newer than this tool, which knows %s; the files that it changes are as expected\n", env.GOVERSION, Newest)
	}
	return root, err
}
