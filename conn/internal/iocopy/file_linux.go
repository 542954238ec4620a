package iocopy

import (
	"cmp"
	"errors"
	"io"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

func kindOf(raw syscall.RawConn) kind {
	k := other
	_ = raw.Control(func(fd uintptr) {
		var stat unix.Stat_t
		if unix.Fstat(int(fd), &stat) != nil {
			return
		}
		switch format := stat.Mode & unix.S_IFMT; format {
		case unix.S_IFIFO:
			k = stream
		case unix.S_IFREG, unix.S_IFBLK:
			switch flags, err := unix.FcntlInt(fd, unix.F_GETFL, 0); {
			case err != nil:
			case flags&unix.O_DIRECT != 0:
				k = direct
			case format == unix.S_IFREG && stat.Size == 0:
				k = generated
			default:
				k = stored
			}
		}
	})
	return k
}

// appends reports whether a file has O_APPEND, which rules out splice.
func appends(raw syscall.RawConn) bool {
	var flags int
	_ = raw.Control(func(fd uintptr) { flags, _ = unix.FcntlInt(fd, unix.F_GETFL, 0) })
	return flags&unix.O_APPEND != 0
}

// file reads a regular file or a block device by its descriptor.
type file struct {
	raw    syscall.RawConn
	direct bool
}

// Read implements io.Reader. For a direct file, p must be the start of a buffer.
func (f *file) Read(p []byte) (n int, err error) {
	read := unix.Read
	if f.direct {
		read = readDirect
	}
	rawErr := f.raw.Read(func(fd uintptr) bool {
		for {
			if n, err = read(int(fd), p); !errors.Is(err, unix.EINTR) {
				return !errors.Is(err, unix.EAGAIN)
			}
		}
	})
	switch {
	case rawErr != nil:
		return 0, rawErr
	case err != nil:
		return 0, os.NewSyscallError("read", err)
	case n == 0:
		return 0, io.EOF
	}
	return n, nil
}

// readDirect reads at any offset and to any length, by reading the whole blocks
// around them into p's capacity.
func readDirect(fd int, p []byte) (int, error) {
	offset, err := unix.Seek(fd, 0, io.SeekCurrent)
	if err != nil {
		return 0, err
	}
	skip := int(offset % blockSize)
	blocks := p[:min(cap(p), (skip+len(p)+blockSize-1)/blockSize*blockSize)]
	n, err := unix.Pread(fd, blocks, offset-int64(skip))
	if err != nil || n <= skip {
		return 0, err
	}
	n = copy(p, blocks[skip:n])
	_, err = unix.Seek(fd, offset+int64(n), io.SeekStart)
	return n, err
}

// unread moves the offset back. A file without an offset keeps nothing, as on TCP.
func (f *file) unread(n int) (err error) {
	rawErr := f.raw.Control(func(fd uintptr) { _, err = unix.Seek(int(fd), -int64(n), io.SeekCurrent) })
	if errors.Is(err, unix.ESPIPE) {
		return nil
	}
	return cmp.Or(rawErr, os.NewSyscallError("lseek", err))
}

func setDirect(raw syscall.RawConn, on bool) (err error) {
	rawErr := raw.Control(func(fd uintptr) {
		var flags int
		if flags, err = unix.FcntlInt(fd, unix.F_GETFL, 0); err != nil {
			return
		}
		if flags &^= unix.O_DIRECT; on {
			flags |= unix.O_DIRECT
		}
		_, err = unix.FcntlInt(fd, unix.F_SETFL, flags)
	})
	return cmp.Or(rawErr, os.NewSyscallError("fcntl", err))
}
