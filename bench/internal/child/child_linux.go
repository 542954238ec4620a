// Package child starts processes that cannot outlive their parent.
package child

import (
	"errors"
	"os/exec"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// Start starts cmd. If cores is not zero, it may use only the first so many of
// this process's cores.
//
// The kernel kills the child when the parent ends in any way. Its own process
// group keeps Ctrl-C from it, so that the parent alone reports the interruption.
func Start(cmd *exec.Cmd, cores uint) error {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	if cores == 0 {
		return cmd.Start()
	}
	// A child inherits the affinity of the thread that starts it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var all, some unix.CPUSet
	if err := unix.SchedGetaffinity(0, &all); err != nil {
		return err
	}
	for _, core := range members(&all)[:min(int(cores), all.Count())] {
		some.Set(core)
	}
	if err := unix.SchedSetaffinity(0, &some); err != nil {
		return err
	}
	return errors.Join(cmd.Start(), unix.SchedSetaffinity(0, &all))
}

// Cores returns the numbers of the cores that this process may use.
func Cores() ([]int, error) {
	var set unix.CPUSet
	err := unix.SchedGetaffinity(0, &set)
	return members(&set), err
}

func members(set *unix.CPUSet) []int {
	var cores []int
	for core := 0; len(cores) < set.Count(); core++ {
		if set.IsSet(core) {
			cores = append(cores, core)
		}
	}
	return cores
}
