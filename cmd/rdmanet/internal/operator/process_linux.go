package operator

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/status"
)

// process is what /proc says of one.
type process struct {
	pid     PID
	program string
	stopped bool
	users   []string // real, effective and so on
	foreign bool     // it is in another network namespace
	names   []string // of the sockets in its namespace that claim its PID; anybody may hold them
}

// finder reads the sockets of each network namespace once.
type finder struct {
	// networks goes by the inode of a namespace's table which, unlike the namespace's own, any user may see.
	networks map[uint64]claims
}

// claims has the names of sockets by the PID in them.
type claims map[string][]string

func (f *finder) findAll() (all []*process, err error) {
	if _, err := os.Stat("/proc/self/net/unix"); err != nil {
		return nil, fmt.Errorf("%w; mount /proc", err)
	}
	entries, err := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.ParseInt(entry.Name(), 10, 32); err == nil {
			if p, err := f.find(PID(pid)); err == nil && len(p.names) > 0 {
				all = append(all, p)
			}
		}
	}
	return all, err
}

func (f *finder) find(pid PID) (*process, error) {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, errors.New("there is no such process; `rdmanet status` lists those that use rdmanet")
	} else if err != nil {
		return nil, err
	}
	p, ownPID := &process{pid: pid}, fmt.Sprint(pid)
	for line := range strings.Lines(string(text)) {
		switch key, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), ":\t"); key {
		case "Name":
			p.program = value
		case "State":
			p.stopped = strings.HasPrefix(strings.ToUpper(value), "T")
		case "Tgid":
			if value != fmt.Sprint(pid) {
				return nil, fmt.Errorf("it is a thread of process %s", value)
			}
		case "Uid":
			p.users = strings.Fields(value)
		case "NSpid":
			ownPID = value[strings.LastIndex(value, "\t")+1:]
		}
	}
	table := fmt.Sprintf("/proc/%d/net/unix", pid)
	var theirs, ours unix.Stat_t
	if err := errors.Join(unix.Stat(table, &theirs), unix.Stat("/proc/self/net/unix", &ours)); err != nil {
		return nil, errors.New("it has exited, or /proc does not show its sockets")
	}
	if f.networks[theirs.Ino] == nil {
		found, err := readClaims(table)
		if err != nil {
			return nil, err
		}
		if f.networks == nil {
			f.networks = map[uint64]claims{}
		}
		f.networks[theirs.Ino] = found
	}
	p.foreign, p.names = theirs.Ino != ours.Ino, f.networks[theirs.Ino][ownPID]
	return p, nil
}

func readClaims(table string) (claims, error) {
	const listens = "00010000"
	text, err := os.ReadFile(table)
	found := claims{}
	for line := range strings.Lines(string(text)) {
		if f := strings.Fields(line); len(f) == 8 && f[3] == listens && strings.HasPrefix(f[7], status.Prefix) {
			pid, _, _ := strings.Cut(strings.TrimPrefix(f[7], status.Prefix), "/")
			found[pid] = append(found[pid], f[7])
		}
	}
	return found, err
}

// dial returns a connection to the process itself. It does not wait.
func (p *process) dial() (c *net.UnixConn, err error) {
	if !p.foreign || len(p.names) == 0 {
		return p.dialHere()
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		var back *os.File
		if back, err = os.Open("/proc/thread-self/ns/net"); err != nil {
			return
		}
		defer back.Close()
		if err = enter(fmt.Sprintf("/proc/%d/ns/net", p.pid)); err != nil {
			err = fmt.Errorf("it is in another network namespace (%w); run the tool as root, or in its container", err)
			return
		}
		c, err = p.dialHere()
		// /proc/self shows the main thread, which may be this one. Any other ends with its goroutine.
		_ = unix.Setns(int(back.Fd()), unix.CLONE_NEWNET)
	}()
	<-done
	return c, err
}

func enter(namespace string) error {
	file, err := os.Open(namespace)
	if err != nil {
		return errors.Unwrap(err) // without the path
	}
	defer file.Close()
	return unix.Setns(int(file.Fd()), unix.CLONE_NEWNET)
}

func (p *process) dialHere() (*net.UnixConn, error) {
	failed := errSilent
	for _, name := range p.names {
		c, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: name})
		switch {
		case errors.Is(err, unix.ECONNREFUSED):
		case errors.Is(err, unix.EAGAIN):
			failed = errors.New("a socket with its PID takes no more calls; it may be stopped")
		case err != nil:
			failed = err
		case p.holds(c):
			return c, nil
		default:
			_ = c.Close()
		}
	}
	return nil, failed
}

// holds reports whether the process listens at the far end. The kernel names whoever began to
// listen, who may have passed the socket on and left the PID to another. So the user must
// agree too, or be root, as for a process that has given up its privileges since.
func (p *process) holds(c *net.UnixConn) bool {
	peer, err := sock.PeerOf(c)
	return err == nil && PID(peer.Pid) == p.pid && (peer.Uid == 0 || slices.Contains(p.users, fmt.Sprint(peer.Uid)))
}
