package gocmd

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// With returns a command for which the go on PATH is this tool.
func With(args []string) (Command, error) {
	self, err := os.Executable()
	if err != nil {
		return Command{}, err
	}
	path, err := FindGo()
	if err != nil {
		return Command{}, err
	}
	c := Command{Path: path, Env: os.Environ()}
	cache, said, err := c.output("env", "GOCACHE")
	if err != nil {
		return Command{}, fmt.Errorf("go env: %w: %s", err, said)
	}
	sum := sha256.Sum256([]byte(self))
	folder := filepath.Join(strings.TrimSpace(string(cache)), "rdmanet", fmt.Sprintf("bin-%x", sum[:8]))
	if !filepath.IsAbs(folder) {
		return Command{}, errors.New("GOCACHE is off: set it to a folder, by its absolute path")
	}
	if err := os.MkdirAll(folder, 0o777); err != nil {
		return Command{}, err
	}
	link := filepath.Join(folder, "go"+filepath.Ext(path))
	if err := os.Symlink(self, link); err != nil && !errors.Is(err, fs.ErrExist) {
		return Command{}, err
	}
	c.Path, c.Args = link, args[1:]
	if args[0] != "go" {
		c.Path, err = exec.LookPath(args[0])
	}
	return c.with("PATH=" + folder + string(filepath.ListSeparator) + os.Getenv("PATH")), err
}
