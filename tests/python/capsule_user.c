/* An extension module in C that links no core, and reaches the package's through covey_python.h. */
#include <covey_python.h>

static const covey_python_api *api;

#define CORE(name) COVEY_PYTHON_FUNCTION(api, name)

static PyObject *raise_failure(covey_status status)
{
    int ranks[8];
    const int count = CORE(covey_error_ranks)(ranks, 8);
    PyObject *error = api->exception(status, CORE(covey_error_message)(), ranks, count);
    if (error) {
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
        Py_DECREF(error);
    }
    return NULL;
}

static PyObject *sum_of_ranks(PyObject *Py_UNUSED(module), PyObject *object)
{
    covey_comm *comm = api->comm_handle(object);
    if (!comm) {
        return NULL;
    }
    int32_t value = CORE(covey_comm_rank)(comm);
    covey_status status = CORE(covey_comm_claim)(comm);
    if (status != COVEY_OK) {
        return raise_failure(status);
    }
    PyThreadState *thread = PyEval_SaveThread();
    status = CORE(covey_all_reduce)(comm, &value, &value, 1, COVEY_INT32, COVEY_SUM, NULL);
    PyEval_RestoreThread(thread);
    CORE(covey_comm_unclaim)(comm);
    return status == COVEY_OK ? PyLong_FromLong(value) : raise_failure(status);
}

static PyObject *owner_of(PyObject *Py_UNUSED(module), PyObject *address)
{
    return api->comm_object(PyLong_AsVoidPtr(address));
}

static PyObject *communicator_of(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *window = NULL;
    PyObject *comm = NULL;
    int type = 0;
    return PyArg_ParseTuple(arguments, "Oi", &window, &type) && api->window_handle(window, type, &comm) ? comm : NULL;
}

static PyObject *window_of(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *comm = NULL;
    PyObject *address = NULL;
    int type = 0;
    if (!PyArg_ParseTuple(arguments, "OOi", &comm, &address, &type)) {
        return NULL;
    }
    return api->window_object(comm, PyLong_AsVoidPtr(address), (covey_type)type, NULL, NULL);
}

static PyObject *address_of(PyObject *Py_UNUSED(module), PyObject *name)
{
    const char *text = PyUnicode_AsUTF8(name);
    return text ? PyLong_FromVoidPtr(api->lookup(text)) : NULL;
}

static PyMethodDef methods[] = {
    {"sum_of_ranks", sum_of_ranks, METH_O, NULL},
    {"owner_of", owner_of, METH_O, NULL},
    {"communicator_of", communicator_of, METH_VARARGS, NULL},
    {"window_of", window_of, METH_VARARGS, NULL},
    {"address_of", address_of, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "capsule_user", .m_methods = methods};

PyMODINIT_FUNC PyInit_capsule_user(void);

PyMODINIT_FUNC PyInit_capsule_user(void)
{
    api = covey_python_import();
    return api ? PyModule_Create(&definition) : NULL;
}
