package routing

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/process"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/route"
	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

func TestMain(m *testing.M) {
	lab.Main(m, map[string]lab.Role{"capture": captureRole, "peer": peerRole, "cgroup": cgroupRole})
}

// answer serves a test's calls until standard input ends.
func answer[Request, Reply any](serve func(Request) (Reply, error)) error {
	for in := json.NewDecoder(os.Stdin); in.More(); {
		var request Request
		if err := in.Decode(&request); err != nil {
			return err
		}
		reply, err := serve(request)
		if err != nil {
			return err
		}
		if err := json.NewEncoder(os.Stdout).Encode(reply); err != nil {
			return err
		}
	}
	return nil
}

func send[Request any](t *testing.T, p *lab.Process, request Request) {
	t.Helper()
	line, err := json.Marshal(request)
	require.NoError(t, err)
	p.Send(t, string(line))
}

func receive[Reply any](t *testing.T, p *lab.Process) (reply Reply) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(p.Line(t)), &reply))
	return reply
}

// secret stands in every packet's worth of a payload.
const secret = "for the peer's eyes only"

func payload(port uint16) []byte {
	b := testnet.Payload{Seed: uint64(port), Size: 20_000}.Bytes()
	for at := 0; at < len(b); at += 500 {
		copy(b[at:], secret)
	}
	return b
}

// socket is what a program chooses for its dialer or listener.
type socket struct {
	Mark, TypeOfService, MaxSegment int
	IPsec                           bool // a policy of the socket's own
	Multipath                       bool
	IPv4Only                        bool // for a listener, in place of a dual-stack socket
	Source                          netip.Addr
	Map                             map[netip.Addr]netip.Addr
}

func (s socket) control() func(string, string, syscall.RawConn) error {
	if s.Mark == 0 && s.TypeOfService == 0 && s.MaxSegment == 0 && !s.IPsec {
		return nil
	}
	return func(_, _ string, raw syscall.RawConn) (err error) {
		controlErr := raw.Control(func(fd uintptr) {
			set := func(level, name, value int) {
				if value != 0 {
					err = errors.Join(err, unix.SetsockoptInt(int(fd), level, name, value))
				}
			}
			set(unix.SOL_SOCKET, unix.SO_MARK, s.Mark)
			set(unix.IPPROTO_IP, unix.IP_TOS, s.TypeOfService)
			set(unix.IPPROTO_TCP, unix.TCP_MAXSEG, s.MaxSegment)
			if s.IPsec {
				err = errors.Join(err, unix.SetsockoptString(int(fd), unix.IPPROTO_IP, unix.IP_XFRM_POLICY, requireESP()))
			}
		})
		return cmp.Or(controlErr, err)
	}
}

// requireESP returns a struct xfrm_userpolicy_info for outgoing IPv4, and one
// struct xfrm_user_tmpl for ESP in transport mode with any algorithm.
func requireESP() string {
	const policySize, templateSize = 168, 64
	b := make([]byte, policySize+templateSize)
	binary.NativeEndian.PutUint16(b[40:], unix.AF_INET) // sel.family
	b[160] = 1                                          // dir
	template := b[policySize:]
	template[20] = unix.IPPROTO_ESP
	binary.NativeEndian.PutUint16(template[24:], unix.AF_INET)
	copy(template[52:], bytes.Repeat([]byte{0xff}, 12))
	return string(b)
}

func (s socket) config() rdmanet.Config {
	return rdmanet.Config{
		SetupTimeout: testnet.Patience, StallTimeout: testnet.Patience, RingSize: 64 << 10,
		// The lab's addresses count as public ones once a router is in the way.
		Destinations: []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0")},
		MapAddress:   func(a netip.Addr) netip.Addr { return s.Map[a] },
	}
}

// order asks a peer for one connection. A listener answers twice: when it
// listens, and when the payload has gone both ways.
type order struct {
	Listen bool
	Addr   netip.AddrPort
	Socket socket
	Busy   bool // in background mode, with as many payloads as it takes
}

func (o order) config() rdmanet.Config {
	c := o.Socket.config()
	if o.Busy {
		c.Upgrade = rdmanet.UpgradeBackground
	}
	return c
}

type outcome struct {
	Transport string
	Code      rdmanet.ReasonCode
	Reason    string
}

func peerRole([]string) error {
	return answer(func(o order) (outcome, error) {
		connect := o.dial
		if o.Listen {
			connect = o.accept
		}
		c, err := connect()
		if err != nil {
			return outcome{}, err
		}
		rdmanet.Inspect(c) // which waits for the link, where a first Write would soon go by TCP
		if err = o.exchange(c); o.Busy && err == nil {
			err = o.keepBusy(c)
		}
		info := rdmanet.Inspect(c)
		return outcome{info.Transport.String(), info.Code, fmt.Sprint(info.Reason)}, errors.Join(err, c.Close(), awaitNoQueuePair())
	})
}

// awaitNoQueuePair keeps a connection's last packets out of the next one's capture.
// A process that is drained keeps no idle session.
func awaitNoQueuePair() error {
	rdmanet.Drain(rdmanet.RDMA)
	defer rdmanet.Resume(rdmanet.RDMA)
	for deadline := time.Now().Add(testnet.Patience); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		if pinned, _ := process.Budget.Usage(); pinned == 0 {
			return nil
		}
	}
	return errors.New("memory is still pinned after Close")
}

func (o order) dial() (net.Conn, error) {
	d := rdmanet.Dialer{Config: o.config()}
	d.Net.Control = o.Socket.control()
	d.Net.SetMultipathTCP(o.Socket.Multipath)
	if o.Socket.Source.IsValid() {
		d.Net.LocalAddr = &net.TCPAddr{IP: o.Socket.Source.AsSlice()}
	}
	return d.Dial("tcp", o.Addr.String())
}

func (o order) accept() (net.Conn, error) {
	lc := rdmanet.ListenConfig{Config: o.config()}
	lc.Net.Control = o.Socket.control()
	if lc.Net.Control != nil || o.Socket.IPv4Only {
		lc.Net.SetMultipathTCP(false) // it lacks some options, and passes no cgroup's mark on
	}
	network := "tcp"
	if o.Socket.IPv4Only {
		network = "tcp4"
	}
	l, err := lc.Listen(context.Background(), network, fmt.Sprint(":", o.Addr.Port()))
	if err != nil {
		return nil, err
	}
	defer l.Close()
	fmt.Println("listening")
	return l.Accept()
}

func (o order) exchange(c net.Conn) error {
	want := payload(o.Addr.Port())
	got := make([]byte, len(want))
	_ = c.SetDeadline(time.Now().Add(testnet.Patience))
	var writeErr error
	size := len(want)
	if o.Busy {
		size = 1000
	}
	for piece := range slices.Chunk(want, size) {
		_, err := c.Write(piece)
		writeErr = cmp.Or(writeErr, err)
	}
	_, readErr := io.ReadFull(c, got)
	if err := errors.Join(writeErr, readErr); err != nil || bytes.Equal(got, want) {
		return err
	}
	return errors.New("the payload has changed")
}

// keepBusy goes on until a while after the listener has got RDMA, or a verdict on its
// route. The listener says before each payload how many are left.
func (o order) keepBusy(c net.Conn) error {
	deadline := time.Now().Add(testnet.Patience)
	for left := []byte{10}; left[0] > 0; time.Sleep(10 * time.Millisecond) {
		var err error
		if o.Listen {
			if info := rdmanet.Inspect(c); info.Transport == rdmanet.RDMA || route.IsVerdict(reason.Code(info.Code)) || time.Now().After(deadline) {
				left[0]--
			}
			_, err = c.Write(left)
		} else {
			_, err = io.ReadFull(c, left)
		}
		if err := cmp.Or(err, o.exchange(c)); err != nil {
			return err
		}
	}
	return nil
}

// cgroupRole becomes an unprivileged peer in a cgroup whose program sets a field
// of every new IP socket: the mark to 7, or the bound device to the one named.
func cgroupRole(args []string) error {
	const deviceField, markField = 0, 16 // in struct bpf_sock
	field, value := uint64(markField), uint64(7)
	if args[0] != "mark" {
		link, err := net.InterfaceByName(args[0])
		if err != nil {
			return err
		}
		field, value = deviceField, uint64(link.Index)
	}
	root, err := os.MkdirTemp("", "cgroup")
	if err != nil {
		return err
	}
	group := fmt.Sprint(root, "/", os.Getpid())
	err = errors.Join(
		unix.Mount("none", root, "cgroup2", 0, ""),
		os.Mkdir(group, 0o755),
		attach(group, []uint64{
			0x02b7 | value<<32, // r2 = value
			0x2163 | field<<16, // *(u32 *)(r1 + field) = r2
			0x00b7 | 1<<32,     // r0 = 1
			0x95,               // exit
		}),
		os.WriteFile(group+"/cgroup.procs", []byte("0"), 0))
	if err != nil {
		return err
	}
	id := fmt.Sprint(user)
	return unix.Exec("/usr/bin/setpriv",
		[]string{"setpriv", "--reuid", id, "--regid", id, "--clear-groups", os.Args[0]}, append(os.Environ(), "RDMALAB_ROLE=peer"))
}

// attach has a cgroup run a program for each new IP socket.
func attach(group string, program []uint64) error {
	dir, err := unix.Open(group, unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	load := struct {
		kind, count   uint32
		code, license unsafe.Pointer
	}{unix.BPF_PROG_TYPE_CGROUP_SOCK, uint32(len(program)), unsafe.Pointer(&program[0]), unsafe.Pointer(new(byte))}
	fd, _, errno := unix.Syscall(unix.SYS_BPF, unix.BPF_PROG_LOAD, uintptr(unsafe.Pointer(&load)), unsafe.Sizeof(load))
	if errno == 0 {
		link := [...]uint32{uint32(dir), uint32(fd), unix.BPF_CGROUP_INET_SOCK_CREATE}
		_, _, errno = unix.Syscall(unix.SYS_BPF, unix.BPF_PROG_ATTACH, uintptr(unsafe.Pointer(&link)), unsafe.Sizeof(link))
	}
	if errno != 0 {
		return os.NewSyscallError("bpf", errno)
	}
	return nil
}
