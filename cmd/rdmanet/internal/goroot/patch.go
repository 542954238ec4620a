package goroot

import (
	"errors"
	"fmt"
	"go/ast"
	"go/build"
	"go/parser"
	"go/token"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// edit replaces text that stands exactly once in a package. It adds no line, so that stack
// traces agree with Go's source.
type edit struct{ old, new string }

// rename frees a function's name for one in _std, which calls it as plainName.
func rename(declaration string) edit {
	at := len("func ")
	if declaration[at] == '(' {
		at = strings.Index(declaration, ") ") + len(") ")
	}
	return edit{declaration, declaration[:at] + "plain" + strings.ToUpper(declaration[at:at+1]) + declaration[at+1:]}
}

// insert puts code at the start of a function or a struct.
func insert(opening, code string) edit { return edit{opening, opening + " " + code + ";"} }

const (
	syscallResults = " uintptr) (r1, r2 uintptr, err Errno) {"
	acceptFunc     = "func (ln *TCPListener) accept() (*TCPConn, error) {"
)

// edits are the changes to the standard library, by package.
var edits = map[string][]edit{
	"net": {
		{"type TCPConn struct {\n\tconn\n", "type TCPConn struct {\n\tconn; stream rdmanetStream; engine *engine\n"},
		{"&TCPConn{conn{fd}}", "&TCPConn{conn: conn{fd}}"},
		{"type TCPListener struct {\n\tfd *netFD\n", "type TCPListener struct {\n\tfd *netFD; listener rdmanetListener; engine *engine\n"},
		rename("func (c *TCPConn) SyscallConn() (syscall.RawConn, error) {"),
		rename("func (c *TCPConn) ReadFrom(r io.Reader) (int64, error) {"),
		rename("func (c *TCPConn) WriteTo(w io.Writer) (int64, error) {"),
		rename("func (c *TCPConn) CloseRead() error {"),
		rename("func (c *TCPConn) CloseWrite() error {"),
		rename("func (c *TCPConn) SetLinger(sec int) error {"),
		rename("func (c *TCPConn) SetKeepAlive(keepalive bool) error {"),
		rename("func (c *TCPConn) SetKeepAlivePeriod(d time.Duration) error {"),
		rename("func (c *TCPConn) SetKeepAliveConfig(config KeepAliveConfig) error {"),
		rename("func (c *TCPConn) SetNoDelay(noDelay bool) error {"),
		rename(acceptFunc),
		rename("func (ln *TCPListener) close() error {"),
		rename("func (l *TCPListener) SetDeadline(t time.Time) error {"),
		rename("func (sd *sysDialer) doDialTCPProto(ctx context.Context, laddr, raddr *TCPAddr, proto int) (*TCPConn, error) {"),
		rename("func (sl *sysListener) listenTCPProto(ctx context.Context, laddr *TCPAddr, proto int) (*TCPListener, error) {"),
		rename("func fileConn(f *os.File) (Conn, error) {"),
		rename("func fileListener(f *os.File) (Listener, error) {"),
	},
	"syscall": {
		insert("func RawSyscall6(trap, a1, a2, a3, a4, a5, a6"+syscallResults,
			"if divertsRaw(trap, a1) { return divert(trap, a1, a2, a3, a4, a5, a6) }; trap &^= undiverted"),
		insert("func Syscall(trap, a1, a2, a3"+syscallResults,
			"if diverts(trap, a1, a2) { return divert(trap, a1, a2, a3, 0, 0, 0) }"),
		insert("func Syscall6(trap, a1, a2, a3, a4, a5, a6"+syscallResults,
			"if diverts(trap, a1, a2) { return divert(trap, a1, a2, a3, a4, a5, a6) }"),
	},
	"internal/poll": {
		insert("func DupCloseOnExec(fd int) (int, string, error) {",
			`fd, refusal := syscall.RdmanetDuplicate(fd); if refusal != 0 { return -1, "dup", refusal }`),
	},
	// The library's goroutines count as the runtime's own, so a program's checks for leaks do not
	// see them. Unlike those they inherit a synctest bubble, whose channels they may have to use.
	"runtime": {
		{
			`return stringslite.HasPrefix(funcname(f), "runtime.")`,
			`name := funcname(f); return stringslite.HasPrefix(name, "runtime.") || stringslite.HasPrefix(name, "` + home + `/")`,
		},
		{
			"if isSystemGoroutine(newg, false) {\n\t\tsched.ngsys.Add(1)\n",
			"system := isSystemGoroutine(newg, false); if system { sched.ngsys.Add(1) }\n" +
				`	if system && !stringslite.HasPrefix(funcname(findfunc(newg.startpc)), "` + home + `/") {` + "\n",
		},
	},
}

// onlyFiles names those with edits, for a package that is too large to read at every build.
var onlyFiles = map[string][]string{"runtime": {"proc.go", "traceback.go"}}

// innerEdits make the engine's copy of package net share the real one's sockets.
var innerEdits = []edit{
	{"\tpfd poll.FD\n", "\tpfd *poll.FD; owner syscall.Conn\n"},
	{"pfd: poll.FD{", "pfd: &poll.FD{"},
	insert("type TCPListener struct {", "acceptShared func() (*TCPConn, error)"),
	rename(acceptFunc),
	{"func newUnixFile(fd int, name string) *os.File", "func newUnixFile(fd int, name string) *os.File { return os.NewFile(uintptr(fd), name) }"},
}

var (
	addressOfPFD    = regexp.MustCompile(`&([\w.]+\.pfd)\b`)
	buildConstraint = regexp.MustCompile(`(?m)^//go:build .*$`)
)

// methods are those that a shell delegates, or that are right without. A later Go's new one could
// move bytes behind the stream's back.
var methods = map[string]string{
	"conn": "Read Write Close LocalAddr RemoteAddr SetDeadline SetReadDeadline SetWriteDeadline SetReadBuffer " +
		"SetWriteBuffer File ok writeBuffers",
	"TCPConn": "SyscallConn ReadFrom WriteTo CloseRead CloseWrite SetLinger SetKeepAlive SetKeepAlivePeriod " +
		"SetKeepAliveConfig SetNoDelay MultipathTCP readFrom writeTo",
	"TCPListener": "SyscallConn AcceptTCP Accept Close Addr SetDeadline File ok accept close file",
}

// sources is Go files by name.
type sources map[string]string

// read returns the files of a package that are built for Linux without cgo, less its tests.
func read(root, pkg string) (sources, error) {
	dir, names := filepath.Join(root, "src", pkg), onlyFiles[pkg]
	if names == nil {
		linux := build.Default
		linux.GOOS, linux.GOARCH, linux.CgoEnabled, linux.BuildTags = "linux", "amd64", false, []string{"netgo"}
		p, err := linux.ImportDir(dir, 0)
		if err != nil {
			return nil, err
		}
		names = p.GoFiles
	}
	files := sources{}
	for _, name := range names {
		text, err := os.ReadFile(filepath.Join(dir, name))
		if errors.Is(err, fs.ErrNotExist) {
			return nil, &UnexpectedError{fmt.Sprintf("package %s has no file %s", pkg, name)}
		} else if err != nil {
			return nil, err
		}
		files[name] = string(text)
	}
	return files, nil
}

// apply returns the names of the files that it has changed.
func (s sources) apply(pkg string, edits []edit) (changed []string, err error) {
	for _, e := range edits {
		var count int
		for name, text := range s {
			if n := strings.Count(text, e.old); n > 0 {
				count, changed = count+n, append(changed, name)
				s[name] = strings.Replace(text, e.old, e.new, 1)
			}
		}
		if count != 1 {
			return nil, &UnexpectedError{fmt.Sprintf("package %s has %q %d times, and not once", pkg, e.old, count)}
		}
	}
	return changed, nil
}

func (s sources) checkMethods() error {
	for name, text := range s {
		file, err := parser.ParseFile(token.NewFileSet(), name, text, parser.SkipObjectResolution)
		if err != nil {
			return &UnexpectedError{err.Error()}
		}
		for _, declaration := range file.Decls {
			f, ok := declaration.(*ast.FuncDecl)
			if !ok || f.Recv == nil {
				continue
			}
			receiver := strings.TrimPrefix(text[f.Recv.List[0].Type.Pos()-1:f.Recv.List[0].Type.End()-1], "*")
			if known, ok := methods[receiver]; ok && !slices.Contains(strings.Fields(known), f.Name.Name) {
				return &UnexpectedError{fmt.Sprintf("net.%s has a new method, %s", receiver, f.Name.Name)}
			}
		}
	}
	return nil
}

// UnexpectedError says how a standard library differs from those that the tool knows.
type UnexpectedError struct{ what string }

func (e *UnexpectedError) Error() string { return e.what }

// targets are the builds that the changes are for. A program that the tool runs inherits its
// GOROOT, and may build for others.
const targets = "linux && (amd64 || arm64)"

// constrain adds a condition to a file's build constraint, and keeps its line numbers.
func constrain(name, text, condition string) string {
	if own := buildConstraint.FindString(text); own != "" {
		return strings.Replace(text, own, "//go:build ("+strings.TrimPrefix(own, "//go:build ")+") && "+condition, 1)
	}
	return "//go:build " + condition + "\n\n//line " + name + ":1\n" + text
}

// addPatches adds the changed files of the standard library, and the inner copy of package net.
func (t tree) addPatches(root string) error {
	for pkg, edits := range edits {
		files, err := read(root, pkg)
		if err != nil {
			return err
		}
		originals := maps.Clone(files)
		changed, err := files.apply(pkg, edits)
		if err != nil {
			return err
		}
		for _, name := range changed {
			t[path.Join(pkg, name)] = constrain(name, files[name], targets)
			t[path.Join(pkg, "plain_"+name)] = constrain(name, originals[name], "!("+targets+")")
		}
	}
	inner, err := read(root, "net")
	if err == nil {
		err = inner.checkMethods()
	}
	if err == nil {
		_, err = inner.apply("net", innerEdits)
	}
	for name, text := range inner {
		t[path.Join(home, "net", name)] = buildConstraint.ReplaceAllString(addressOfPFD.ReplaceAllString(text, "$1"), "")
	}
	return err
}
