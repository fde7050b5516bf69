package intentstore

import (
	"reflect"
	"runtime"
	"strings"
	"unsafe"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
)

// nature is what a handler means by returning nil.
type nature uint8

const (
	// opaque stands behind other middleware, and may be either of the others.
	opaque nature = iota
	// plain has handled the command.
	plain
	// selective may have ignored it, as a cqrs processor does those it does not know.
	selective
)

// natureOf tells a processor's handler from others. Watermill has no way to ask:
// it adds both with AddConsumerHandler, whose closure holds only the function
// that it was given. Whatever is not that closure is opaque, which is safe.
func natureOf(next message.HandlerFunc) nature {
	if name, file := source(next); !strings.Contains(name, ".AddConsumerHandler.func") || !strings.HasSuffix(file, "/message/router.go") {
		return opaque
	}
	type closure struct {
		_       uintptr
		handler message.NoPublishHandlerFunc
	}
	name, _ := source((*(**closure)(unsafe.Pointer(&next))).handler)
	if strings.HasPrefix(name, reflect.TypeFor[cqrs.CommandProcessor]().PkgPath()+".") {
		return selective
	}
	return plain
}

func source(function any) (name, file string) {
	frame, _ := runtime.CallersFrames([]uintptr{reflect.ValueOf(function).Pointer() + 1}).Next()
	return frame.Function, frame.File
}
