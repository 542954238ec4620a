// Ways moves checked bytes in every way that a program can. It does not know of rdmanet.
//
//	ways echo HOST      prints its address, and then a line for each connection that has ended
//	ways try ADDRESS    reads lines of "WAY fresh|busy", and answers each
//	ways idle [tcp]     prints what the process has, with a TCP connection or without, and panics
//	ways exit           exits with status 7
//	ways wait           prints a line, and waits for the end of its input
//
// Counts of bytes by TCP are the kernel's own, for both directions.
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
	"runtime"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	payload = 512 << 10
	// piece is how much a way sends before it reads the echo.
	piece = 16 << 10
)

var commands = map[string]func(args []string){
	"echo": func(args []string) { serve(args[0]) },
	"try":  func(args []string) { try(args[0]) },
	"idle": func([]string) { idle() },
	"exit": func([]string) { os.Exit(7) },
	"wait": func([]string) { fmt.Println("waiting"); must(io.ReadAll(os.Stdin)) },
}

func main() { commands[os.Args[1]](os.Args[2:]) }

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func control(c *net.TCPConn, f func(fd int)) {
	check(must(c.SyscallConn()).Control(func(fd uintptr) { f(int(fd)) }))
}

func bytesByTCP(c *net.TCPConn) (n uint64) {
	control(c, func(fd int) {
		info := must(unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO))
		n = info.Bytes_acked + info.Bytes_received
	})
	return n
}

// serve echoes. It reads addresses from its input, and echoes on a connection to each too.
func serve(host string) {
	l := must(net.Listen("tcp", net.JoinHostPort(host, "0")))
	fmt.Println(l.Addr())
	go func() {
		for {
			go echo(must(l.Accept()).(*net.TCPConn))
		}
	}()
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		go echo(must(net.Dial("tcp", lines.Text())).(*net.TCPConn))
	}
}

func echo(c *net.TCPConn) {
	defer c.Close()
	must(io.Copy(struct{ io.Writer }{c}, struct{ io.Reader }{c}))
	fmt.Println(bytesByTCP(c))
}

// errRefused is a way's word that it was not given the descriptor.
var errRefused = errors.New("refused")

// try answers with the outcome, and the bytes that went by TCP before the way began.
func try(address string) {
	random := rand.NewChaCha8([32]byte{15})
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		name, age, _ := strings.Cut(lines.Text(), " ")
		open, move := opens["Dial"], ways[name]
		if move == nil {
			open, move = opens[name], plain
		}
		c := open(address)
		if age == "busy" {
			keepBusy(c, random)
		}
		before, outcome, sent := bytesByTCP(c), "intact", make([]byte, payload)
		random.Read(sent)
		check(c.SetDeadline(time.Now().Add(3 * time.Minute)))
		got, err := move(c, sent)
		if err == errRefused {
			outcome = "refused"
			got, err = plain(c, sent)
		}
		if check(err); !bytes.Equal(got, sent) {
			outcome = "damaged"
		}
		c.Close() // some ways have closed it
		fmt.Println(outcome, before)
	}
}

// keepBusy returns once both directions have left TCP.
func keepBusy(c *net.TCPConn, random io.Reader) {
	sent := make([]byte, piece)
	for {
		before := bytesByTCP(c)
		must(random.Read(sent))
		if !bytes.Equal(sent, must(plain(c, sent))) {
			panic("damaged before the way began")
		}
		if bytesByTCP(c) == before {
			return
		}
	}
}

// idle uses the sockets that are not the engine's business first.
func idle() {
	udp := must(net.ListenPacket("udp", "127.0.0.1:0"))
	must(udp.WriteTo([]byte("x"), udp.LocalAddr()))
	pair := must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0))
	local := must(net.FileConn(os.NewFile(uintptr(pair[0]), "")))
	must(local.Write([]byte("x")))
	var open []net.Conn
	if len(os.Args) > 2 {
		l := must(net.Listen("tcp", "127.0.0.1:0"))
		open = append(open, must(net.Dial("tcp", l.Addr().String())), must(l.Accept()))
		defer l.Close()
	}
	libraries := 0
	for line := range bytes.Lines(must(os.ReadFile("/proc/self/maps"))) {
		if bytes.Contains(line, []byte(" r-xp ")) && bytes.Contains(line, []byte(".so")) {
			libraries++
		}
	}
	fmt.Printf("%d goroutines, %d descriptors, %d libraries\n", runtime.NumGoroutine(), len(must(os.ReadDir("/proc/self/fd"))), libraries)
	defer runtime.KeepAlive([]any{udp, local, open})
	panic("only a traceback shows the system's goroutines")
}
