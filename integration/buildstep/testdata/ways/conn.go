package main

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
)

// opens are the ways to get a connection. A listener prints its address, for the peer to dial.
var opens = map[string]func(address string) *net.TCPConn{
	"Dial": func(address string) *net.TCPConn { return must(net.Dial("tcp", address)).(*net.TCPConn) },
	"DialTCP": func(address string) *net.TCPConn {
		return must(net.DialTCP("tcp", nil, must(net.ResolveTCPAddr("tcp", address))))
	},
	"Listen": func(address string) *net.TCPConn { return accept(must(net.Listen("tcp", towards(address).String()))) },
	"ListenTCP": func(address string) *net.TCPConn {
		l := must(net.ListenTCP("tcp", towards(address)))
		defer l.Close()
		fmt.Println(l.Addr())
		return must(l.AcceptTCP())
	},
	"FileListener": func(address string) *net.TCPConn {
		old := must(net.ListenTCP("tcp", towards(address)))
		f := must(old.File())
		check(old.Close())
		l := must(net.FileListener(f))
		check(f.Close())
		return accept(l)
	},
}

// towards returns this host's address on the route to another. It sends nothing.
func towards(address string) *net.TCPAddr {
	c := must(net.Dial("udp", address))
	defer c.Close()
	return &net.TCPAddr{IP: c.LocalAddr().(*net.UDPAddr).IP}
}

func accept(l net.Listener) *net.TCPConn {
	defer l.Close()
	fmt.Println(l.Addr())
	return must(l.Accept()).(*net.TCPConn)
}

// A way sends data, and returns its echo.
type way func(c *net.TCPConn, data []byte) ([]byte, error)

var ways = map[string]way{
	"writev": func(c *net.TCPConn, data []byte) ([]byte, error) {
		return inPieces(data, c.Read, func(p []byte) (int, error) {
			n, err := (&net.Buffers{p[:1], nil, p[1 : len(p)/3], p[len(p)/3:]}).WriteTo(c)
			return int(n), err
		})
	},
	"sendfile": func(c *net.TCPConn, data []byte) ([]byte, error) {
		return whileSending(c, len(data), func() { must(c.ReadFrom(fileOf(data))) })
	},
	"File.WriteTo": func(c *net.TCPConn, data []byte) ([]byte, error) {
		return whileSending(c, len(data), func() { must(fileOf(data).WriteTo(c)) })
	},
	"File.ReadFrom": func(c *net.TCPConn, data []byte) ([]byte, error) {
		f := fileOf(nil)
		go func() { must(c.Write(data)) }()
		must(f.ReadFrom(io.LimitReader(c, int64(len(data)))))
		must(f.Seek(0, io.SeekStart))
		return io.ReadAll(f)
	},
	"splice":      spliced(tcpPair, func(c *net.TCPConn) io.Reader { return c }),
	"splice-bare": spliced(barePair, func(c *net.TCPConn) io.Reader { return c }),
	"splice-unix": spliced(unixPair, func(c *net.TCPConn) io.Reader { return c }),
	// Package net tries sendfile from anything that has SyscallConn.
	"splice-wrapped": spliced(barePair, func(c *net.TCPConn) io.Reader { return struct{ *net.TCPConn }{c} }),

	"read":      rawWith(sysRead, sysWrite),
	"unix.Read": rawWith(unixRead, unixWrite),
	"readv":     rawWith(readv, writev),
	"recvmsg":   rawWith(recvmsg, sendmsg),
	"peek":      rawWith(peekThenRead, sysWrite),
	"poll":      rawWith(pollThenRead, sysWrite),

	"File":        byFile,
	"File-shared": byFileAndConn,
	"File-midway": byFileMidway,
	"File-closed": byFileAfterClose,
	"FileConn":    byFileConn,
	"child":       byChild,
	"dup":         byDup,
	"epoll":       eventLoop(fromControl),
	"epoll-kept":  eventLoop(fromRawRead),
	"SCM_RIGHTS":  byMessage,
}

func plain(c *net.TCPConn, data []byte) ([]byte, error) { return inPieces(data, c.Read, c.Write) }

type transfer func(p []byte) (int, error)

func (f transfer) Read(p []byte) (int, error) { return f(p) }

func inPieces(data []byte, read, write transfer) (got []byte, err error) {
	for p := range slices.Chunk(data, piece) {
		back := make([]byte, len(p))
		for len(p) > 0 {
			n, err := write(p)
			if err != nil {
				return nil, err
			}
			p = p[n:]
		}
		if _, err := io.ReadFull(read, back); err != nil {
			return nil, err
		}
		got = append(got, back...)
	}
	return got, nil
}

func whileSending(r io.Reader, size int, send func()) ([]byte, error) {
	sent := make(chan struct{})
	go func() { send(); close(sent) }()
	got := make([]byte, size)
	_, err := io.ReadFull(r, got)
	<-sent
	return got, err
}

func fileOf(data []byte) *os.File {
	f := must(os.CreateTemp("", "ways"))
	check(os.Remove(f.Name()))
	must(f.WriteAt(data, 0))
	return f
}

// spliced makes this process a proxy between c and one end of a pair, with and without a limit.
func spliced(pair func() (a, b net.Conn), source func(*net.TCPConn) io.Reader) way {
	return func(c *net.TCPConn, data []byte) ([]byte, error) {
		user, proxy := pair()
		defer user.Close()
		half := int64(len(data) / 2)
		go func() { must(io.Copy(user, bytes.NewReader(data))) }()
		go func() {
			must(io.CopyN(c, proxy, half))
			must(io.CopyN(c, proxy, int64(len(data))-half))
			check(c.CloseWrite())
		}()
		go func() {
			must(io.CopyN(proxy, source(c), half))
			must(io.Copy(proxy, source(c)))
			check(proxy.Close())
		}()
		return io.ReadAll(user)
	}
}

func tcpPair() (a, b net.Conn) {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	defer l.Close()
	return must(net.Dial("tcp", l.Addr().String())), must(l.Accept())
}

// barePair's second end has been made from a descriptor.
func barePair() (a, b net.Conn) {
	a, b = tcpPair()
	defer b.Close()
	f := must(b.(*net.TCPConn).File())
	defer f.Close()
	return a, must(net.FileConn(f))
}

func unixPair() (a, b net.Conn) {
	l := must(net.Listen("unix", ""))
	defer l.Close()
	return must(net.Dial("unix", l.Addr().String())), must(l.Accept())
}
