package main

import (
	"fmt"
	"io"
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// These hand a descriptor on at an awkward moment, and print what arrives.
func init() {
	commands["during-a-raw-read"] = func([]string) { duringARawRead() }
	commands["after-a-peek"] = func([]string) { afterAPeek() }
	commands["beside-an-idle-copy"] = func([]string) { besideAnIdleCopy() }
	commands["blocking-poll"] = func([]string) { blockingPoll() }
}

func connected() (dialed, accepted *net.TCPConn) {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	defer l.Close()
	dialed, accepted = must(net.Dial("tcp", l.Addr().String())).(*net.TCPConn), must(l.Accept()).(*net.TCPConn)
	check(accepted.SetDeadline(time.Now().Add(time.Minute)))
	return dialed, accepted
}

// receive calls waiting each time that there is nothing.
func receive(c *net.TCPConn, size, flags int, waiting func()) string {
	p := make([]byte, size)
	check(must(c.SyscallConn()).Read(func(fd uintptr) bool {
		n, _, err := unix.Recvfrom(int(fd), p, flags)
		if err == unix.EAGAIN {
			waiting()
			return false
		}
		p = p[:must(n, err)]
		return true
	}))
	return string(p)
}

func duringARawRead() {
	a, b := connected()
	waiting, got := make(chan bool, 100), make(chan string)
	go func() { got <- receive(b, 5, 0, func() { waiting <- true }) }()
	<-waiting
	check(must(b.File()).Close())
	must(io.WriteString(a, "helloworld"))
	fmt.Println(<-got, receive(b, 5, 0, func() {}))
}

func afterAPeek() {
	a, b := connected()
	must(io.WriteString(a, "hello"))
	peeked, p := receive(b, 5, unix.MSG_PEEK, func() {}), make([]byte, 5)
	control(b, func(fd int) {
		check(unix.EpollCtl(must(unix.EpollCreate1(0)), unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{}))
		must(unix.Read(fd, p))
	})
	fmt.Println(peeked, string(p))
}

func besideAnIdleCopy() {
	a, b := connected()
	source, feed := io.Pipe()
	go io.Copy(a, source)
	must(io.WriteString(feed, "hello "))
	p := make([]byte, 6)
	must(io.ReadFull(b, p))
	check(must(a.File()).Close())
	must(io.WriteString(a, "world"))
	check(a.Close())
	fmt.Println(string(p) + string(must(io.ReadAll(b))))
}

func blockingPoll() {
	a, b := connected()
	time.AfterFunc(100*time.Millisecond, func() { must(io.WriteString(a, "hello")) })
	check(must(b.SyscallConn()).Read(func(fd uintptr) bool {
		for {
			if n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 30_000); err != unix.EINTR {
				fmt.Print(must(n, err), " ")
				return true
			}
		}
	}))
	fmt.Println(receive(b, 5, 0, func() {}))
}
