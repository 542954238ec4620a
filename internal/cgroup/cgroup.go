// Package cgroup reads the limits of the process's control groups, in version 1 and 2.
package cgroup

import (
	"io/fs"
	"iter"
	"path"
	"slices"
	"strings"
)

// Group gives the text of one group's file, or nothing if it has none of that name.
type Group func(file string) string

// Binding returns the groups whose limits on a controller bind the process: its own, and
// those above it. root is the file system's.
func Binding(root fs.FS, controller string) iter.Seq[Group] {
	read := func(name ...string) string {
		text, _ := fs.ReadFile(root, path.Join(name...))
		return string(text)
	}
	return func(yield func(Group) bool) {
		for line := range strings.Lines(read("proc/self/cgroup")) {
			fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
			if len(fields) < 3 {
				continue
			}
			mount := "sys/fs/cgroup"
			if slices.Contains(strings.Split(fields[1], ","), controller) {
				mount = path.Join(mount, controller)
			} else if fields[1] != "" {
				continue
			}
			// In a container the top of the mount is the process's own group, whatever its name.
			for group := path.Join("/", fields[2]); ; group = path.Dir(group) {
				if !yield(func(file string) string { return read(mount, group, file) }) {
					return
				}
				if group == "/" {
					break
				}
			}
		}
	}
}
