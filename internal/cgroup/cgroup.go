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
// those above it as far as they are mounted. root is the file system's.
func Binding(root fs.FS, controller string) iter.Seq[Group] {
	read := func(name ...string) string {
		text, _ := fs.ReadFile(root, strings.TrimPrefix(path.Join(name...), "/"))
		return string(text)
	}
	return func(yield func(Group) bool) {
		v1, v2 := ownGroups(read("proc/self/cgroup"), controller)
		for line := range strings.Lines(read("proc/self/mountinfo")) {
			before, after, _ := strings.Cut(line, " - ")
			mount, system := strings.Fields(before), strings.Fields(after)
			if len(mount) < 5 || len(system) < 3 {
				continue
			}
			own := v2
			if system[0] == "cgroup" && listed(system[2], controller) {
				own = v1
			} else if system[0] != "cgroup2" {
				continue
			}
			// A container's mount may show only a part of the hierarchy.
			top, point := unescape.Replace(mount[3]), unescape.Replace(mount[4])
			below, inside := strings.CutPrefix(own+"/", strings.TrimSuffix(top, "/")+"/")
			if own == "" || !inside {
				continue
			}
			for group := path.Join("/", below); ; group = path.Dir(group) {
				if !yield(func(file string) string { return read(point, group, file) }) {
					return
				}
				if group == "/" {
					break
				}
			}
		}
	}
}

// unescape undoes what the kernel does to the paths in mountinfo.
var unescape = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)

func listed(list, name string) bool { return slices.Contains(strings.Split(list, ","), name) }

// ownGroups finds the process's group in each version, in the text of /proc/self/cgroup.
func ownGroups(text, controller string) (v1, v2 string) {
	for line := range strings.Lines(text) {
		switch fields := strings.SplitN(strings.TrimSpace(line), ":", 3); {
		case len(fields) < 3:
		case fields[1] == "":
			v2 = fields[2]
		case listed(fields[1], controller):
			v1 = fields[2]
		}
	}
	return v1, v2
}
