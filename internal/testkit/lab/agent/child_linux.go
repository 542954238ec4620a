package agent

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// confine applies limits through util-linux's prlimit and setpriv. Each
// replaces itself with the next program, so the pid is the command's own.
func confine(c *Command) (*exec.Cmd, error) {
	var wrappers []string
	if c.Memlock != 0 {
		wrappers = append(wrappers, "prlimit", fmt.Sprintf("--memlock=%d", c.Memlock), "--")
	}
	switch {
	case c.User != 0:
		id := strconv.Itoa(c.User)
		wrappers = append(wrappers, "setpriv", "--reuid", id, "--regid", id, "--clear-groups", "--pdeathsig", "KILL", "--")
	case c.Memlock != 0 && os.Geteuid() == 0:
		// CAP_IPC_LOCK would make the limit void.
		wrappers = append(wrappers, "setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock", "--")
	}
	argv := slices.Concat(wrappers, c.Argv)
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	return cmd, cmd.Err
}

// wait waits for the child and ends what it left in its process group. It does
// so before reaping the child, while the group's id cannot be anyone else's.
func (p *child) wait() error {
	pid := p.cmd.Process.Pid
	for {
		err := unix.Waitid(unix.P_PID, pid, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil)
		if err == nil {
			_ = unix.Kill(-pid, unix.SIGKILL)
		}
		if !errors.Is(err, unix.EINTR) {
			return p.cmd.Wait()
		}
	}
}
