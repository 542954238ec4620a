package main

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// These print how a stream ends whose descriptor has been duplicated.
func init() {
	commands["linger"] = func(args []string) { linger(args[0], must(strconv.Atoi(args[1]))) }
	commands["late-reader"] = func(args []string) { readLate(args[0]) }
	commands["fill"] = func(args []string) { fill(args[0], args[1]) }
	commands["file-after-accept"] = func([]string) { fileAfterAccept() }
	commands["hasty-clients"] = func(args []string) { dialAndWrite(args[0]) }
}

// duplicate says what File has given, and closes that.
func duplicate(c *net.TCPConn) string {
	f := must(c.File())
	defer f.Close()
	var port int
	check(must(f.SyscallConn()).Control(func(fd uintptr) { port = must(unix.Getpeername(int(fd))).(*unix.SockaddrInet4).Port }))
	if port == c.RemoteAddr().(*net.TCPAddr).Port {
		return "socket"
	}
	return "relay"
}

func endOf(err error) string {
	if errors.Is(err, syscall.ECONNRESET) {
		return "reset"
	}
	check(err)
	return "EOF"
}

func lingerOf(c *net.TCPConn) (seconds int) {
	seconds = -1
	control(c, func(fd int) {
		if l := must(unix.GetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER)); l.Onoff != 0 {
			seconds = int(l.Linger)
		}
	})
	return seconds
}

// linger sets the option before File or after it.
func linger(when string, seconds int) {
	a, b := connected()
	if when == "before" {
		check(a.SetLinger(seconds))
	}
	kind := duplicate(a)
	if when == "after" {
		check(a.SetLinger(seconds))
	}
	must(io.WriteString(a, "hello"))
	must(io.ReadFull(b, make([]byte, 5)))
	// A relay has its own use for the option until it has seen that no more output waits.
	got := lingerOf(a)
	for began := time.Now(); got != seconds && time.Since(began) < 10*time.Second; got = lingerOf(a) {
		time.Sleep(time.Millisecond)
	}
	check(a.Close())
	_, err := io.ReadAll(b)
	fmt.Printf("%s: linger %d, %s\n", kind, got, endOf(err))
}

// withClient returns a listener, and this program in a role that is given its address.
func withClient(role ...string) (*net.TCPListener, *exec.Cmd) {
	l := must(net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}))
	check(l.SetDeadline(time.Now().Add(3 * time.Minute)))
	client := exec.Command(must(os.Executable()), append(role, l.Addr().String())...)
	client.Stderr = os.Stderr
	return l, client
}

func seeded(seed byte, size int) []byte {
	data := make([]byte, size)
	rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

// fill writes until nothing more is taken, and ends by "close" or by "exit" alone.
func fill(ending, address string) {
	c := must(net.Dial("tcp", address)).(*net.TCPConn)
	kind, written := duplicate(c), 0
	random, next := rand.NewChaCha8([32]byte{3}), []byte{}
	for n := 1; n > 0; written += n {
		if len(next) == 0 {
			next = make([]byte, piece)
			random.Read(next)
		}
		check(c.SetWriteDeadline(time.Now().Add(500 * time.Millisecond)))
		n, _ = c.Write(next)
		next = next[n:]
	}
	if fmt.Println(kind, written); ending == "close" {
		check(c.Close())
	}
}

// readLate reads nothing until fill has exited, or has been in Close for a while.
func readLate(ending string) {
	l, client := withClient("fill", ending)
	output := bufio.NewReader(must(client.StdoutPipe()))
	check(client.Start())
	c := must(l.Accept())
	var kind string
	var written int
	must(fmt.Fscanln(output, &kind, &written))
	if ending == "exit" {
		must(io.ReadAll(output))
	} else {
		time.Sleep(200 * time.Millisecond)
	}
	got, err := io.ReadAll(c)
	check(client.Wait())
	outcome := "whole"
	if !bytes.HasPrefix(seeded(3, written), got) {
		outcome = "damaged"
	} else if len(got) < written {
		outcome = "cut short"
	}
	fmt.Printf("%s: %s, %s\n", kind, outcome, endOf(err))
}

const hastyClients = 100

// request is shorter than a marker in some rounds, and longer in others.
func request(round int) []byte { return seeded(byte(round), 1+round*round) }

// dialAndWrite sends a request as soon as it has a connection, and wants its echo.
func dialAndWrite(address string) {
	intact := 0
	for round := range hastyClients {
		c := must(net.Dial("tcp", address))
		check(c.SetDeadline(time.Now().Add(time.Minute)))
		must(c.Write(request(round)))
		if bytes.Equal(must(io.ReadAll(c)), request(round)) {
			intact++
		}
		check(c.Close())
	}
	fmt.Println(intact, "intact")
}

// fileAfterAccept serves each connection by its descriptor, which it takes at varied times.
func fileAfterAccept() {
	l, client := withClient("hasty-clients")
	client.Stdout = os.Stdout
	check(client.Start())
	for round := 0; round < hastyClients; {
		c := must(l.AcceptTCP())
		for began := time.Now(); time.Since(began) < time.Duration(round%10)*40*time.Microsecond; {
		}
		f := must(c.File())
		check(c.Close())
		got := make([]byte, len(request(round)))
		// A dial that gives up may reset its connection, and make another.
		if n, err := io.ReadFull(f, got); n > 0 {
			must(f.Write(got[:must(n, err)]))
			round++
		}
		check(f.Close())
	}
	check(client.Wait())
}
