// Package goroot makes the GOROOT that `rdmanet go` builds with: links to a toolchain's own
// files, a few changed ones, and the library below package net.
//
// The go command's -overlay cannot reach the module cache, where downloaded toolchains lie, and
// a program may need that flag itself.
package goroot

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// originFile names the toolchain that a GOROOT of ours was made from.
const originFile = "rdmanet-origin"

// Origin returns the toolchain behind a GOROOT of ours, and any other as it is.
func Origin(root string) string {
	if origin, err := os.ReadFile(filepath.Join(root, originFile)); root != "" && err == nil {
		return string(origin)
	}
	return root
}

// Make returns the GOROOT for a toolchain, in a folder of cache. Its name follows from its
// content, and it appears whole, so any number of builds may ask at once.
func Make(toolchain, cache string) (string, error) {
	files := tree{}
	if err := files.addLibrary(); err != nil {
		return "", err
	}
	if err := files.addPatches(toolchain); err != nil {
		return "", err
	}
	hash := sha256.New()
	fmt.Fprintln(hash, toolchain)
	version, _ := os.ReadFile(filepath.Join(toolchain, "VERSION")) // a toolchain may be replaced in place
	hash.Write(version)
	for _, name := range slices.Sorted(maps.Keys(files)) {
		fmt.Fprintln(hash, name, len(files[name]), files[name])
	}
	root := filepath.Join(cache, fmt.Sprintf("goroot-%x", hash.Sum(nil)[:8]))
	if Origin(root) == toolchain {
		_ = os.Chtimes(root, time.Time{}, time.Now())
		return root, nil
	}
	trim(cache)

	if err := os.MkdirAll(cache, 0o777); err != nil {
		return "", err
	}
	draft, err := os.MkdirTemp(cache, "draft-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(draft)
	made := filepath.Join(draft, "goroot")
	if err := files.write(toolchain, made); err != nil {
		return "", err
	}
	if err := os.Rename(made, root); err != nil && Origin(root) != toolchain {
		return "", fmt.Errorf("%w; delete %s", err, root)
	}
	return root, nil
}

// unusedFor is how long the go command keeps what is in its own cache.
const unusedFor = 5 * 24 * time.Hour

func trim(cache string) {
	entries, _ := os.ReadDir(cache)
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && !strings.HasPrefix(entry.Name(), "bin-") && time.Since(info.ModTime()) > unusedFor {
			_ = os.RemoveAll(filepath.Join(cache, entry.Name()))
		}
	}
}

func (t tree) write(toolchain, root string) error {
	src := filepath.Join(root, "src")
	for name, text := range t {
		name = filepath.Join(src, name)
		if err := os.MkdirAll(filepath.Dir(name), 0o777); err != nil {
			return err
		}
		if err := os.WriteFile(name, []byte(text), 0o666); err != nil {
			return err
		}
	}
	// Every toolchain has x/sys for its own commands.
	unix := filepath.Join(toolchain, "src/cmd/vendor/golang.org/x/sys/unix")
	if _, err := os.Stat(unix); err != nil {
		return &UnexpectedError{err.Error()}
	}
	if err := mirror(unix, filepath.Join(src, home, "unix")); err != nil {
		return err
	}
	if err := mirror(filepath.Join(toolchain, "src"), src); err != nil {
		return err
	}
	entries, err := os.ReadDir(toolchain)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if name := entry.Name(); name != "src" {
			if err := os.Symlink(filepath.Join(toolchain, name), filepath.Join(root, name)); err != nil {
				return err
			}
		}
	}
	return os.WriteFile(filepath.Join(root, originFile), []byte(toolchain), 0o666)
}

// mirror fills a folder with what it lacks of another. The go command's patterns do not follow
// links to folders, and it embeds no link, so packages are real folders and their data is copied.
func mirror(from, to string) error {
	entries, err := os.ReadDir(from)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(to, 0o777); err != nil {
		return err
	}
	for _, entry := range entries {
		name := entry.Name()
		source, target := filepath.Join(from, name), filepath.Join(to, name)
		info, err := os.Stat(source)
		if err != nil {
			continue // a broken link
		}
		_, missing := os.Lstat(target)
		switch whole := name == "cmd" || name == "testdata"; {
		case info.IsDir() && !whole:
			err = mirror(source, target)
		case missing == nil:
		case whole || isSource(name):
			err = os.Symlink(source, target)
		default:
			err = copyFile(source, target, info.Mode())
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func copyFile(source, target string, mode fs.FileMode) error {
	data, err := os.ReadFile(source)
	if err != nil {
		return err
	}
	return os.WriteFile(target, data, mode|0o200)
}
